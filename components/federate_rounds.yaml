# PIPELINE DEFINITION
# Name: federate-rounds
# Description: Coordinate the rounds and the tests at the sites, resuming from a checkpoint if there is one.
# Inputs:
#    admin_kit: str
#    first_model: str
#    plan: system.Artifact
# Outputs:
#    Output: str
components:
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
deploymentSpec:
  executors:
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
pipelineInfo:
  name: federate-rounds
root:
  dag:
    outputs:
      parameters:
        Output:
          valueFromParameter:
            outputParameterKey: Output
            producerSubtask: federate-rounds
    tasks:
      federate-rounds:
        cachingOptions:
          enableCache: true
        componentRef:
          name: comp-federate-rounds
        inputs:
          artifacts:
            plan:
              componentInputArtifact: plan
          parameters:
            admin_kit:
              componentInputParameter: admin_kit
            first_model:
              componentInputParameter: first_model
        taskInfo:
          name: federate-rounds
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
schemaVersion: 2.1.0
sdkVersion: kfp-2.18.2
