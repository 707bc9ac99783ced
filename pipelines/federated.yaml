# PIPELINE DEFINITION
# Name: otoflow-federated
# Description: Train and test at the sites with differential privacy, and register the model in MLflow as challenger.
# Inputs:
#    admin_kit: str [Default: '/var/run/otoflow/admin-kit']
#    delta: float [Default: 1e-05]
#    epsilon: float [Default: 8.0]
#    first_model: str [Default: '']
#    new_cohorts_only: bool [Default: False]
#    purpose: str [Default: '']
#    recipe: str [Default: 'default']
#    requester: str [Default: '']
#    settings: str [Default: '']
#    sites: list
#    start_over: bool [Default: False]
#    strategy: str [Default: 'fedsgd']
#    taxonomy: str [Default: '']
# Outputs:
#    Output: str
components:
  comp-federate-evaluate:
    executorLabel: exec-federate-evaluate
    inputDefinitions:
      parameters:
        run_id:
          description: A run whose rounds are over.
          parameterType: STRING
    outputDefinitions:
      artifacts:
        metrics:
          artifactType:
            schemaTitle: system.Metrics
            schemaVersion: 0.0.1
        model:
          artifactType:
            schemaTitle: system.Model
            schemaVersion: 0.0.1
        report:
          artifactType:
            schemaTitle: system.HTML
            schemaVersion: 0.0.1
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
  comp-federate-rounds:
    executorLabel: exec-federate-rounds
    inputDefinitions:
      artifacts:
        plan:
          artifactType:
            schemaTitle: system.Artifact
            schemaVersion: 0.0.1
          description: The run's plan.
      parameters:
        admin_kit:
          description: The directory with the certificate that the federation server
            accepts jobs from.
          parameterType: STRING
        first_model:
          description: The registered version that the plan starts from, or empty.
          parameterType: STRING
    outputDefinitions:
      parameters:
        Output:
          parameterType: STRING
  comp-register:
    executorLabel: exec-register
    inputDefinitions:
      artifacts:
        model:
          artifactType:
            schemaTitle: system.Model
            schemaVersion: 0.0.1
          description: The finished model.
      parameters:
        run_id:
          defaultValue: ''
          description: An MLflow run to finish with it, or empty for a new one.
          isOptional: true
          parameterType: STRING
    outputDefinitions:
      parameters:
        Output:
          parameterType: STRING
deploymentSpec:
  executors:
    exec-federate-evaluate:
      container:
        args:
        - --executor_input
        - '{{$}}'
        - --function_to_execute
        - federate_evaluate
        command:
        - sh
        - -ec
        - 'program_path=$(mktemp -d)


          printf "%s" "$0" > "$program_path/ephemeral_component.py"

          _KFP_RUNTIME=true python3 -m kfp.dsl.executor_main                         --component_module_path                         "$program_path/ephemeral_component.py"                         "$@"

          '
        - "\nimport kfp\nfrom kfp import dsl\nfrom kfp.dsl import *\nfrom typing import\
          \ *\n\ndef federate_evaluate(\n    run_id: str, model: dsl.Output[dsl.Model],\
          \ metrics: dsl.Output[dsl.Metrics], report: dsl.Output[dsl.HTML]\n) -> None:\n\
          \    \"\"\"Make the model and its report from what the sites released, at\
          \ no further cost in privacy.\n\n    Args:\n        run_id: A run whose\
          \ rounds are over.\n        model: The finished model, with its evidence\
          \ and card.\n        metrics: The headline figures, which include the noise.\n\
          \        report: The evaluation report.\n    \"\"\"\n    from pathlib import\
          \ Path\n\n    from otoflow import progress\n    from otoflow.federation.server.model_export\
          \ import write_version\n    from otoflow.storage.store import open_store\n\
          \    from otoflow_components.task import log_task, publish_results\n\n \
          \   with log_task(), progress.report_step(\"Building the model and its report\"\
          ):\n        publish_results(write_version(open_store(), run_id, Path(model.path)),\
          \ metrics, report)\n\n"
        image: otoflow/components:0.3.0
        resources:
          cpuLimit: 8.0
          cpuRequest: 0.25
          memoryRequest: 2.147483648
          resourceCpuLimit: '8'
          resourceCpuRequest: 250m
          resourceMemoryRequest: 2Gi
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
        resources:
          cpuLimit: 8.0
          cpuRequest: 0.25
          memoryRequest: 2.147483648
          resourceCpuLimit: '8'
          resourceCpuRequest: 250m
          resourceMemoryRequest: 2Gi
    exec-federate-rounds:
      container:
        args:
        - --executor_input
        - '{{$}}'
        - --function_to_execute
        - federate_rounds
        command:
        - sh
        - -ec
        - 'program_path=$(mktemp -d)


          printf "%s" "$0" > "$program_path/ephemeral_component.py"

          _KFP_RUNTIME=true python3 -m kfp.dsl.executor_main                         --component_module_path                         "$program_path/ephemeral_component.py"                         "$@"

          '
        - "\nimport kfp\nfrom kfp import dsl\nfrom kfp.dsl import *\nfrom typing import\
          \ *\n\ndef federate_rounds(plan: dsl.Input[dsl.Artifact], admin_kit: str,\
          \ first_model: str) -> str:\n    \"\"\"Coordinate the rounds and the tests\
          \ at the sites, resuming from a checkpoint if there is one.\n\n    Args:\n\
          \        plan: The run's plan.\n        admin_kit: The directory with the\
          \ certificate that the federation server accepts jobs from.\n        first_model:\
          \ The registered version that the plan starts from, or empty.\n\n    Returns:\n\
          \        The run's id, in MLflow and in the sites' ledgers.\n    \"\"\"\n\
          \    from pathlib import Path\n\n    from otoflow.federation.protocol.plan\
          \ import Plan\n    from otoflow.operations.federated_run import execute_plan\n\
          \    from otoflow_components.task import log_task\n\n    with log_task():\n\
          \        run_plan = Plan.from_file(Path(plan.path))\n        execute_plan(run_plan,\
          \ Path(admin_kit), first_model)\n        return run_plan.run\n\n"
        image: otoflow/components:0.3.0
        resources:
          cpuLimit: 8.0
          cpuRequest: 0.25
          memoryRequest: 2.147483648
          resourceCpuLimit: '8'
          resourceCpuRequest: 250m
          resourceMemoryRequest: 2Gi
    exec-register:
      container:
        args:
        - --executor_input
        - '{{$}}'
        - --function_to_execute
        - register
        command:
        - sh
        - -ec
        - 'program_path=$(mktemp -d)


          printf "%s" "$0" > "$program_path/ephemeral_component.py"

          _KFP_RUNTIME=true python3 -m kfp.dsl.executor_main                         --component_module_path                         "$program_path/ephemeral_component.py"                         "$@"

          '
        - "\nimport kfp\nfrom kfp import dsl\nfrom kfp.dsl import *\nfrom typing import\
          \ *\n\ndef register(model: dsl.Input[dsl.Model], run_id: str = \"\") ->\
          \ str:\n    \"\"\"Record the model in MLflow as the next version, aliased\
          \ challenger.\n\n    Args:\n        model: The finished model.\n       \
          \ run_id: An MLflow run to finish with it, or empty for a new one.\n\n \
          \   Returns:\n        The version's number.\n    \"\"\"\n    from pathlib\
          \ import Path\n\n    from otoflow.data.withdrawals import guard_registration\n\
          \    from otoflow.model.adaptation import read_adaptations\n    from otoflow.model.directory\
          \ import ModelDirectory\n    from otoflow.registry.register import register_version\n\
          \    from otoflow.storage.store import open_store\n    from otoflow.training.checkpoint\
          \ import get_checkpoint_prefix\n    from otoflow_components.task import\
          \ log_task\n\n    with log_task():\n        store, model_directory = open_store(),\
          \ ModelDirectory.open(Path(model.path))\n        dataset_ids = [adaptation.dataset\
          \ for adaptation in read_adaptations(model_directory).values()]\n      \
          \  # A federated version names no data set. It has spent its \u03B5, so\
          \ it is registered and left to the gate.\n        with guard_registration(store,\
          \ [model_directory.spec.dataset, *dataset_ids]):\n            version =\
          \ register_version(model_directory, run_id or None)\n        store.delete(get_checkpoint_prefix(model_directory.spec))\n\
          \        return version\n\n"
        image: otoflow/components:0.3.0
        resources:
          cpuLimit: 8.0
          cpuRequest: 0.25
          memoryRequest: 2.147483648
          resourceCpuLimit: '8'
          resourceCpuRequest: 250m
          resourceMemoryRequest: 2Gi
pipelineInfo:
  description: Train and test at the sites with differential privacy, and register
    the model in MLflow as challenger.
  name: otoflow-federated
root:
  dag:
    outputs:
      parameters:
        Output:
          valueFromParameter:
            outputParameterKey: Output
            producerSubtask: register
    tasks:
      federate-evaluate:
        cachingOptions: {}
        componentRef:
          name: comp-federate-evaluate
        dependentTasks:
        - federate-rounds
        inputs:
          parameters:
            run_id:
              taskOutputParameter:
                outputParameterKey: Output
                producerTask: federate-rounds
        retryPolicy:
          backoffDuration: 30s
          backoffFactor: 2.0
          backoffMaxDuration: 31449600s
          maxRetryCount: 2
        taskInfo:
          name: federate-evaluate
      federate-plan:
        cachingOptions: {}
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
        retryPolicy:
          backoffDuration: 30s
          backoffFactor: 2.0
          backoffMaxDuration: 31449600s
          maxRetryCount: 2
        taskInfo:
          name: federate-plan
      federate-rounds:
        cachingOptions: {}
        componentRef:
          name: comp-federate-rounds
        dependentTasks:
        - federate-plan
        inputs:
          artifacts:
            plan:
              taskOutputArtifact:
                outputArtifactKey: plan
                producerTask: federate-plan
          parameters:
            admin_kit:
              componentInputParameter: admin_kit
            first_model:
              componentInputParameter: first_model
        retryPolicy:
          backoffDuration: 30s
          backoffFactor: 2.0
          backoffMaxDuration: 31449600s
          maxRetryCount: 5
        taskInfo:
          name: federate-rounds
      register:
        cachingOptions: {}
        componentRef:
          name: comp-register
        dependentTasks:
        - federate-evaluate
        - federate-rounds
        inputs:
          artifacts:
            model:
              taskOutputArtifact:
                outputArtifactKey: model
                producerTask: federate-evaluate
          parameters:
            run_id:
              taskOutputParameter:
                outputParameterKey: Output
                producerTask: federate-rounds
        retryPolicy:
          backoffDuration: 30s
          backoffFactor: 2.0
          backoffMaxDuration: 31449600s
          maxRetryCount: 2
        taskInfo:
          name: register
  inputDefinitions:
    parameters:
      admin_kit:
        defaultValue: /var/run/otoflow/admin-kit
        description: Where the admin kit is. On a cluster, leave it as it is.
        isOptional: true
        parameterType: STRING
      delta:
        defaultValue: 1.0e-05
        description: The probability with which that bound may fail.
        isOptional: true
        parameterType: NUMBER_DOUBLE
      epsilon:
        defaultValue: 8.0
        description: The most that the run may cost each patient. Every site charges
          it to its own budget.
        isOptional: true
        parameterType: NUMBER_DOUBLE
      first_model:
        defaultValue: ''
        description: A registered version's number to start from. Leave it empty to
          start afresh.
        isOptional: true
        parameterType: STRING
      new_cohorts_only:
        defaultValue: false
        description: "Use only cohorts that no training run has used, so first_model's\
          \ \u03B5 does not add."
        isOptional: true
        parameterType: BOOLEAN
      purpose:
        defaultValue: ''
        description: Why the run is needed. Each site's administrator sees it, and
          its ledger records it.
        isOptional: true
        parameterType: STRING
      recipe:
        defaultValue: default
        description: A preset's name, such as default, or a recipe as YAML.
        isOptional: true
        parameterType: STRING
      requester:
        defaultValue: ''
        description: Your name or team. Each site's administrator sees it, and its
          ledger records it.
        isOptional: true
        parameterType: STRING
      settings:
        defaultValue: ''
        description: 'Further federation settings as YAML, such as {rounds: 50, quorum:
          2}.'
        isOptional: true
        parameterType: STRING
      sites:
        description: The sites' names, such as ["north", "south"].
        parameterType: LIST
      start_over:
        defaultValue: false
        description: Begin a new run, at a new cost, even if an unfinished one has
          the same settings.
        isOptional: true
        parameterType: BOOLEAN
      strategy:
        defaultValue: fedsgd
        description: fedsgd, fedavg, fedprox or otofl.
        isOptional: true
        parameterType: STRING
      taxonomy:
        defaultValue: ''
        description: A taxonomy as YAML. Leave it empty for the built-in one.
        isOptional: true
        parameterType: STRING
  outputDefinitions:
    parameters:
      Output:
        parameterType: STRING
schemaVersion: 2.1.0
sdkVersion: kfp-2.18.2
---
platforms:
  kubernetes:
    deploymentSpec:
      executors:
        exec-federate-evaluate:
          configMapAsEnv:
          - configMapName: otoflow-pipeline
            configMapNameParameter:
              runtimeValue:
                constant: otoflow-pipeline
            keyToEnv:
            - configMapKey: OTOFLOW_STORE
              envVar: OTOFLOW_STORE
            - configMapKey: AWS_ENDPOINT_URL
              envVar: AWS_ENDPOINT_URL
            - configMapKey: MLFLOW_TRACKING_URI
              envVar: MLFLOW_TRACKING_URI
            optional: false
          secretAsEnv:
          - keyToEnv:
            - envVar: AWS_ACCESS_KEY_ID
              secretKey: AWS_ACCESS_KEY_ID
            - envVar: AWS_SECRET_ACCESS_KEY
              secretKey: AWS_SECRET_ACCESS_KEY
            - envVar: MLFLOW_TRACKING_USERNAME
              secretKey: MLFLOW_TRACKING_USERNAME
            - envVar: MLFLOW_TRACKING_PASSWORD
              secretKey: MLFLOW_TRACKING_PASSWORD
            optional: false
            secretName: otoflow-pipeline
            secretNameParameter:
              runtimeValue:
                constant: otoflow-pipeline
        exec-federate-plan:
          configMapAsEnv:
          - configMapName: otoflow-pipeline
            configMapNameParameter:
              runtimeValue:
                constant: otoflow-pipeline
            keyToEnv:
            - configMapKey: OTOFLOW_STORE
              envVar: OTOFLOW_STORE
            - configMapKey: AWS_ENDPOINT_URL
              envVar: AWS_ENDPOINT_URL
            - configMapKey: MLFLOW_TRACKING_URI
              envVar: MLFLOW_TRACKING_URI
            optional: false
          secretAsEnv:
          - keyToEnv:
            - envVar: AWS_ACCESS_KEY_ID
              secretKey: AWS_ACCESS_KEY_ID
            - envVar: AWS_SECRET_ACCESS_KEY
              secretKey: AWS_SECRET_ACCESS_KEY
            - envVar: MLFLOW_TRACKING_USERNAME
              secretKey: MLFLOW_TRACKING_USERNAME
            - envVar: MLFLOW_TRACKING_PASSWORD
              secretKey: MLFLOW_TRACKING_PASSWORD
            optional: false
            secretName: otoflow-pipeline
            secretNameParameter:
              runtimeValue:
                constant: otoflow-pipeline
        exec-federate-rounds:
          configMapAsEnv:
          - configMapName: otoflow-pipeline
            configMapNameParameter:
              runtimeValue:
                constant: otoflow-pipeline
            keyToEnv:
            - configMapKey: OTOFLOW_STORE
              envVar: OTOFLOW_STORE
            - configMapKey: AWS_ENDPOINT_URL
              envVar: AWS_ENDPOINT_URL
            - configMapKey: MLFLOW_TRACKING_URI
              envVar: MLFLOW_TRACKING_URI
            optional: false
          secretAsEnv:
          - keyToEnv:
            - envVar: AWS_ACCESS_KEY_ID
              secretKey: AWS_ACCESS_KEY_ID
            - envVar: AWS_SECRET_ACCESS_KEY
              secretKey: AWS_SECRET_ACCESS_KEY
            - envVar: MLFLOW_TRACKING_USERNAME
              secretKey: MLFLOW_TRACKING_USERNAME
            - envVar: MLFLOW_TRACKING_PASSWORD
              secretKey: MLFLOW_TRACKING_PASSWORD
            optional: false
            secretName: otoflow-pipeline
            secretNameParameter:
              runtimeValue:
                constant: otoflow-pipeline
          secretAsVolume:
          - mountPath: /var/run/otoflow/admin-kit
            optional: false
            secretName: otoflow-admin-kit
            secretNameParameter:
              runtimeValue:
                constant: otoflow-admin-kit
        exec-register:
          configMapAsEnv:
          - configMapName: otoflow-pipeline
            configMapNameParameter:
              runtimeValue:
                constant: otoflow-pipeline
            keyToEnv:
            - configMapKey: OTOFLOW_STORE
              envVar: OTOFLOW_STORE
            - configMapKey: AWS_ENDPOINT_URL
              envVar: AWS_ENDPOINT_URL
            - configMapKey: MLFLOW_TRACKING_URI
              envVar: MLFLOW_TRACKING_URI
            optional: false
          secretAsEnv:
          - keyToEnv:
            - envVar: AWS_ACCESS_KEY_ID
              secretKey: AWS_ACCESS_KEY_ID
            - envVar: AWS_SECRET_ACCESS_KEY
              secretKey: AWS_SECRET_ACCESS_KEY
            - envVar: MLFLOW_TRACKING_USERNAME
              secretKey: MLFLOW_TRACKING_USERNAME
            - envVar: MLFLOW_TRACKING_PASSWORD
              secretKey: MLFLOW_TRACKING_PASSWORD
            optional: false
            secretName: otoflow-pipeline
            secretNameParameter:
              runtimeValue:
                constant: otoflow-pipeline
