# PIPELINE DEFINITION
# Name: evaluate
# Description: Score the test split, beside the champion.
# Inputs:
#    dataset: system.Dataset
#    trained: system.Model
# Outputs:
#    metrics: system.Metrics
#    model: system.Model
#    report: system.HTML
components:
  comp-evaluate:
    executorLabel: exec-evaluate
    inputDefinitions:
      artifacts:
        dataset:
          artifactType:
            schemaTitle: system.Dataset
            schemaVersion: 0.0.1
          description: The data set's manifest.
        trained:
          artifactType:
            schemaTitle: system.Model
            schemaVersion: 0.0.1
          description: The trained model.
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
    exec-evaluate:
      container:
        args:
        - --executor_input
        - '{{$}}'
        - --function_to_execute
        - evaluate
        command:
        - sh
        - -ec
        - 'program_path=$(mktemp -d)


          printf "%s" "$0" > "$program_path/ephemeral_component.py"

          _KFP_RUNTIME=true python3 -m kfp.dsl.executor_main                         --component_module_path                         "$program_path/ephemeral_component.py"                         "$@"

          '
        - "\nimport kfp\nfrom kfp import dsl\nfrom kfp.dsl import *\nfrom typing import\
          \ *\n\ndef evaluate(\n    dataset: dsl.Input[dsl.Dataset],\n    trained:\
          \ dsl.Input[dsl.Model],\n    model: dsl.Output[dsl.Model],\n    metrics:\
          \ dsl.Output[dsl.Metrics],\n    report: dsl.Output[dsl.HTML],\n) -> None:\n\
          \    \"\"\"Score the test split, beside the champion.\n\n    Args:\n   \
          \     dataset: The data set's manifest.\n        trained: The trained model.\n\
          \        model: The finished model, with its evidence and card.\n      \
          \  metrics: The headline figures.\n        report: The evaluation report.\n\
          \    \"\"\"\n    from pathlib import Path\n\n    from otoflow.data.dataset\
          \ import DataSet\n    from otoflow.evaluation.champion import find_baseline_model\n\
          \    from otoflow.evaluation.evaluate import evaluate_trained_model\n  \
          \  from otoflow.model.directory import ModelDirectory\n    from otoflow.networks.devices\
          \ import use_gpus\n    from otoflow.storage.store import open_store\n  \
          \  from otoflow_components.task import log_task, publish_results\n\n   \
          \ with log_task(), use_gpus(0):\n        store, loaded_dataset = open_store(),\
          \ DataSet.from_file(Path(dataset.path))\n        baseline_model = find_baseline_model(store,\
          \ loaded_dataset.synthetic)\n        evaluated_model = evaluate_trained_model(\n\
          \            store, loaded_dataset, ModelDirectory.open(Path(trained.path)),\
          \ Path(model.path), baseline_model\n        )\n        publish_results(evaluated_model,\
          \ metrics, report)\n\n"
        image: otoflow/components:0.3.0
pipelineInfo:
  name: evaluate
root:
  dag:
    outputs:
      artifacts:
        metrics:
          artifactSelectors:
          - outputArtifactKey: metrics
            producerSubtask: evaluate
        model:
          artifactSelectors:
          - outputArtifactKey: model
            producerSubtask: evaluate
        report:
          artifactSelectors:
          - outputArtifactKey: report
            producerSubtask: evaluate
    tasks:
      evaluate:
        cachingOptions:
          enableCache: true
        componentRef:
          name: comp-evaluate
        inputs:
          artifacts:
            dataset:
              componentInputArtifact: dataset
            trained:
              componentInputArtifact: trained
        taskInfo:
          name: evaluate
  inputDefinitions:
    artifacts:
      dataset:
        artifactType:
          schemaTitle: system.Dataset
          schemaVersion: 0.0.1
        description: The data set's manifest.
      trained:
        artifactType:
          schemaTitle: system.Model
          schemaVersion: 0.0.1
        description: The trained model.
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
