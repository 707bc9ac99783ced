# PIPELINE DEFINITION
# Name: federate-plan
# Description: Calibrate a federated run's noise to its privacy target, and open its run in MLflow.
# Inputs:
#    delta: float
#    epsilon: float
#    first_model: str
#    new_cohorts_only: bool [Default: False]
#    purpose: str [Default: '']
#    recipe: str
#    requester: str [Default: '']
#    settings: str
#    sites: list
#    start_over: bool
#    strategy: str
#    taxonomy: str
# Outputs:
#    plan: system.Artifact
components:
  comp-federate-plan:
    executorLabel: exec-federate-plan
    inputDefinitions:
      parameters:
        delta:
          description: The probability with which that bound may fail.
          parameterType: NUMBER_DOUBLE
        epsilon:
          description: The most that the run may cost each patient.
          parameterType: NUMBER_DOUBLE
        first_model:
          description: A registered version to start from, or empty.
          parameterType: STRING
        new_cohorts_only:
          defaultValue: false
          description: Whether to use only cohorts that no training run has used.
          isOptional: true
          parameterType: BOOLEAN
        purpose:
          defaultValue: ''
          description: Why, for each site's ledger.
          isOptional: true
          parameterType: STRING
        recipe:
          description: A preset's name, or a recipe as YAML.
          parameterType: STRING
        requester:
          defaultValue: ''
          description: Who asks for the run, for each site's ledger.
          isOptional: true
          parameterType: STRING
        settings:
          description: Further federation settings as YAML. They override the three
            above.
          parameterType: STRING
        sites:
          description: The sites' names.
          parameterType: LIST
        start_over:
          description: Whether to begin a new run even if an unfinished one has the
            same settings.
          parameterType: BOOLEAN
        strategy:
          description: fedsgd, fedavg, fedprox or otofl.
          parameterType: STRING
        taxonomy:
          description: A taxonomy as YAML, or empty for the built-in one.
          parameterType: STRING
    outputDefinitions:
      artifacts:
        plan:
          artifactType:
            schemaTitle: system.Artifact
            schemaVersion: 0.0.1
deploymentSpec:
  executors:
    exec-federate-plan:
      container:
        args:
        - --executor_input
        - '{{$}}'
        - --function_to_execute
        - federate_plan
        command:
        - sh
        - -ec
        - 'program_path=$(mktemp -d)


          printf "%s" "$0" > "$program_path/ephemeral_component.py"

          _KFP_RUNTIME=true python3 -m kfp.dsl.executor_main                         --component_module_path                         "$program_path/ephemeral_component.py"                         "$@"

          '
        - "\nimport kfp\nfrom kfp import dsl\nfrom kfp.dsl import *\nfrom typing import\
          \ *\n\ndef federate_plan(\n    sites: list[str],\n    epsilon: float,\n\
          \    delta: float,\n    strategy: str,\n    settings: str,\n    recipe:\
          \ str,\n    taxonomy: str,\n    first_model: str,\n    start_over: bool,\n\
          \    plan: dsl.Output[dsl.Artifact],\n    new_cohorts_only: bool = False,\n\
          \    requester: str = \"\",\n    purpose: str = \"\",\n) -> None:\n    \"\
          \"\"Calibrate a federated run's noise to its privacy target, and open its\
          \ run in MLflow.\n\n    Args:\n        sites: The sites' names.\n      \
          \  epsilon: The most that the run may cost each patient.\n        delta:\
          \ The probability with which that bound may fail.\n        strategy: fedsgd,\
          \ fedavg, fedprox or otofl.\n        settings: Further federation settings\
          \ as YAML. They override the three above.\n        recipe: A preset's name,\
          \ or a recipe as YAML.\n        taxonomy: A taxonomy as YAML, or empty for\
          \ the built-in one.\n        first_model: A registered version to start\
          \ from, or empty.\n        start_over: Whether to begin a new run even if\
          \ an unfinished one has the same settings.\n        plan: Every release\
          \ that the run will ask for, with its noise.\n        new_cohorts_only:\
          \ Whether to use only cohorts that no training run has used.\n        requester:\
          \ Who asks for the run, for each site's ledger.\n        purpose: Why, for\
          \ each site's ledger.\n    \"\"\"\n    from pathlib import Path\n\n    from\
          \ otoflow.config.recipe import Recipe\n    from otoflow.config.taxonomy\
          \ import Taxonomy\n    from otoflow.operations.federated_run import assign_run_id,\
          \ create_plan, parse_settings, set_requester\n    from otoflow_components.task\
          \ import log_task\n\n    with log_task():\n        federation_settings =\
          \ parse_settings(\n            settings, {\"epsilon\": epsilon, \"delta\"\
          : delta, \"strategy\": strategy}\n        )\n        draft_plan = create_plan(\n\
          \            sites,\n            Recipe.parse(recipe),\n            Taxonomy.load(taxonomy),\n\
          \            federation_settings,\n            first_model,\n          \
          \  new_cohorts_only,\n        )\n        run_plan = assign_run_id(set_requester(draft_plan,\
          \ requester, purpose), first_model, start_over)\n        Path(plan.path).write_bytes(run_plan.to_json())\n\
          \        plan.metadata.update(run=run_plan.run, rounds=run_plan.rounds,\
          \ epsilon=f\"{run_plan.epsilon:.4g}\")\n\n"
        image: otoflow/components:0.3.0
pipelineInfo:
  name: federate-plan
root:
  dag:
    outputs:
      artifacts:
        plan:
          artifactSelectors:
          - outputArtifactKey: plan
            producerSubtask: federate-plan
    tasks:
      federate-plan:
        cachingOptions:
          enableCache: true
        componentRef:
          name: comp-federate-plan
        inputs:
          parameters:
            delta:
              componentInputParameter: delta
            epsilon:
              componentInputParameter: epsilon
            first_model:
              componentInputParameter: first_model
            new_cohorts_only:
              componentInputParameter: new_cohorts_only
            purpose:
              componentInputParameter: purpose
            recipe:
              componentInputParameter: recipe
            requester:
              componentInputParameter: requester
            settings:
              componentInputParameter: settings
            sites:
              componentInputParameter: sites
            start_over:
              componentInputParameter: start_over
            strategy:
              componentInputParameter: strategy
            taxonomy:
              componentInputParameter: taxonomy
        taskInfo:
          name: federate-plan
  inputDefinitions:
    parameters:
      delta:
        description: The probability with which that bound may fail.
        parameterType: NUMBER_DOUBLE
      epsilon:
        description: The most that the run may cost each patient.
        parameterType: NUMBER_DOUBLE
      first_model:
        description: A registered version to start from, or empty.
        parameterType: STRING
      new_cohorts_only:
        defaultValue: false
        description: Whether to use only cohorts that no training run has used.
        isOptional: true
        parameterType: BOOLEAN
      purpose:
        defaultValue: ''
        description: Why, for each site's ledger.
        isOptional: true
        parameterType: STRING
      recipe:
        description: A preset's name, or a recipe as YAML.
        parameterType: STRING
      requester:
        defaultValue: ''
        description: Who asks for the run, for each site's ledger.
        isOptional: true
        parameterType: STRING
      settings:
        description: Further federation settings as YAML. They override the three
          above.
        parameterType: STRING
      sites:
        description: The sites' names.
        parameterType: LIST
      start_over:
        description: Whether to begin a new run even if an unfinished one has the
          same settings.
        parameterType: BOOLEAN
      strategy:
        description: fedsgd, fedavg, fedprox or otofl.
        parameterType: STRING
      taxonomy:
        description: A taxonomy as YAML, or empty for the built-in one.
        parameterType: STRING
  outputDefinitions:
    artifacts:
      plan:
        artifactType:
          schemaTitle: system.Artifact
          schemaVersion: 0.0.1
schemaVersion: 2.1.0
sdkVersion: kfp-2.18.2
