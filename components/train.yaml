# PIPELINE DEFINITION
# Name: train
# Description: Train a network on the views, resuming from a checkpoint if there is one, and export its graph.
# Inputs:
#    accelerators: str [Default: '0']
#    dataset: system.Dataset
#    recipe: str
#    views: system.Dataset
# Outputs:
#    model: system.Model
components:
  comp-train:
    executorLabel: exec-train
    inputDefinitions:
      artifacts:
        dataset:
          artifactType:
            schemaTitle: system.Dataset
            schemaVersion: 0.0.1
          description: The data set's manifest.
        views:
          artifactType:
            schemaTitle: system.Dataset
            schemaVersion: 0.0.1
          description: The views to train on.
      parameters:
        accelerators:
          defaultValue: '0'
          description: How many GPUs to fine-tune on. A recipe that trains only a
            head uses none.
          isOptional: true
          parameterType: STRING
        recipe:
          description: A preset's name, or a recipe as YAML.
          parameterType: STRING
    outputDefinitions:
      artifacts:
        model:
          artifactType:
            schemaTitle: system.Model
            schemaVersion: 0.0.1
deploymentSpec:
  executors:
    exec-train:
      container:
        args:
        - --executor_input
        - '{{$}}'
        - --function_to_execute
        - train
        command:
        - sh
        - -ec
        - 'program_path=$(mktemp -d)


          printf "%s" "$0" > "$program_path/ephemeral_component.py"

          _KFP_RUNTIME=true python3 -m kfp.dsl.executor_main                         --component_module_path                         "$program_path/ephemeral_component.py"                         "$@"

          '
        - "\nimport kfp\nfrom kfp import dsl\nfrom kfp.dsl import *\nfrom typing import\
          \ *\n\ndef train(\n    dataset: dsl.Input[dsl.Dataset],\n    views: dsl.Input[dsl.Dataset],\n\
          \    recipe: str,\n    model: dsl.Output[dsl.Model],\n    accelerators:\
          \ str = \"0\",\n) -> None:\n    \"\"\"Train a network on the views, resuming\
          \ from a checkpoint if there is one, and export its graph.\n\n    Args:\n\
          \        dataset: The data set's manifest.\n        views: The views to\
          \ train on.\n        recipe: A preset's name, or a recipe as YAML.\n   \
          \     model: The trained model, with its calibration and thresholds.\n \
          \       accelerators: How many GPUs to fine-tune on. A recipe that trains\
          \ only a head uses none.\n    \"\"\"\n    from pathlib import Path\n\n \
          \   from otoflow.config.recipe import Recipe\n    from otoflow.data.dataset\
          \ import DataSet\n    from otoflow.networks.devices import use_gpus\n  \
          \  from otoflow.storage.store import open_store\n    from otoflow.training.gpu_allocation\
          \ import count_training_gpus, parse_gpu_count\n    from otoflow.training.train\
          \ import train_model\n    from otoflow.training.views import ViewManifest\n\
          \    from otoflow_components.task import log_task\n\n    with log_task():\n\
          \        effective_recipe = Recipe.parse(recipe).replace(**dict(ViewManifest.from_file(Path(views.path))))\n\
          \        loaded_dataset = DataSet.from_file(Path(dataset.path))\n      \
          \  with use_gpus(count_training_gpus(effective_recipe, parse_gpu_count(accelerators)))\
          \ as devices:\n            train_model(open_store(), loaded_dataset, effective_recipe,\
          \ Path(model.path), devices)\n        model.framework = \"keras\"\n\n"
        image: otoflow/components:0.3.0
pipelineInfo:
  name: train
root:
  dag:
    outputs:
      artifacts:
        model:
          artifactSelectors:
          - outputArtifactKey: model
            producerSubtask: train
    tasks:
      train:
        cachingOptions:
          enableCache: true
        componentRef:
          name: comp-train
        inputs:
          artifacts:
            dataset:
              componentInputArtifact: dataset
            views:
              componentInputArtifact: views
          parameters:
            accelerators:
              componentInputParameter: accelerators
            recipe:
              componentInputParameter: recipe
        taskInfo:
          name: train
  inputDefinitions:
    artifacts:
      dataset:
        artifactType:
          schemaTitle: system.Dataset
          schemaVersion: 0.0.1
        description: The data set's manifest.
      views:
        artifactType:
          schemaTitle: system.Dataset
          schemaVersion: 0.0.1
        description: The views to train on.
    parameters:
      accelerators:
        defaultValue: '0'
        description: How many GPUs to fine-tune on. A recipe that trains only a head
          uses none.
        isOptional: true
        parameterType: STRING
      recipe:
        description: A preset's name, or a recipe as YAML.
        parameterType: STRING
  outputDefinitions:
    artifacts:
      model:
        artifactType:
          schemaTitle: system.Model
          schemaVersion: 0.0.1
schemaVersion: 2.1.0
sdkVersion: kfp-2.18.2
