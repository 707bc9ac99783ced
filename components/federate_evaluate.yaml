# PIPELINE DEFINITION
# Name: federate-evaluate
# Description: Make the model and its report from what the sites released, at no further cost in privacy.
# Inputs:
#    run_id: str
# Outputs:
#    metrics: system.Metrics
#    model: system.Model
#    report: system.HTML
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
pipelineInfo:
  name: federate-evaluate
root:
  dag:
    outputs:
      artifacts:
        metrics:
          artifactSelectors:
          - outputArtifactKey: metrics
            producerSubtask: federate-evaluate
        model:
          artifactSelectors:
          - outputArtifactKey: model
            producerSubtask: federate-evaluate
        report:
          artifactSelectors:
          - outputArtifactKey: report
            producerSubtask: federate-evaluate
    tasks:
      federate-evaluate:
        cachingOptions:
          enableCache: true
        componentRef:
          name: comp-federate-evaluate
        inputs:
          parameters:
            run_id:
              componentInputParameter: run_id
        taskInfo:
          name: federate-evaluate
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
schemaVersion: 2.1.0
sdkVersion: kfp-2.18.2
