# PIPELINE DEFINITION
# Name: allocate-gpus
# Description: Decide how many GPUs each task reserves, so that none reserves a GPU that it would not use.
# Inputs:
#    accelerators: str
#    dataset: system.Dataset
#    recipe: str
# Outputs:
#    extraction_gpus: str
#    training_gpus: str
components:
  comp-allocate-gpus:
    executorLabel: exec-allocate-gpus
    inputDefinitions:
      artifacts:
        dataset:
          artifactType:
            schemaTitle: system.Dataset
            schemaVersion: 0.0.1
          description: The data set's manifest.
      parameters:
        accelerators:
          description: The maximum number of GPUs for one task.
          parameterType: STRING
        recipe:
          description: A preset's name, or a recipe as YAML.
          parameterType: STRING
    outputDefinitions:
      parameters:
        extraction_gpus:
          parameterType: STRING
        training_gpus:
          parameterType: STRING
deploymentSpec:
  executors:
    exec-allocate-gpus:
      container:
        args:
        - --executor_input
        - '{{$}}'
        - --function_to_execute
        - allocate_gpus
        command:
        - sh
        - -ec
        - 'program_path=$(mktemp -d)


          printf "%s" "$0" > "$program_path/ephemeral_component.py"

          _KFP_RUNTIME=true python3 -m kfp.dsl.executor_main                         --component_module_path                         "$program_path/ephemeral_component.py"                         "$@"

          '
        - "\nimport kfp\nfrom kfp import dsl\nfrom kfp.dsl import *\nfrom typing import\
          \ *\n\ndef allocate_gpus(\n    dataset: dsl.Input[dsl.Dataset],\n    recipe:\
          \ str,\n    accelerators: str,\n    extraction_gpus: dsl.OutputPath(str),\
          \  # type: ignore[valid-type]\n    training_gpus: dsl.OutputPath(str), \
          \ # type: ignore[valid-type]\n) -> None:\n    \"\"\"Decide how many GPUs\
          \ each task reserves, so that none reserves a GPU that it would not use.\n\
          \n    Args:\n        dataset: The data set's manifest.\n        recipe:\
          \ A preset's name, or a recipe as YAML.\n        accelerators: The maximum\
          \ number of GPUs for one task.\n        extraction_gpus: 1 if the recipe\
          \ needs features that are not cached, otherwise 0.\n        training_gpus:\
          \ All of them if the recipe fine-tunes, otherwise 0.\n    \"\"\"\n    from\
          \ pathlib import Path\n\n    from otoflow.config.recipe import Recipe\n\
          \    from otoflow.data.dataset import DataSet\n    from otoflow.storage.store\
          \ import open_store\n    from otoflow.training.gpu_allocation import count_extraction_gpus,\
          \ count_training_gpus, parse_gpu_count\n    from otoflow.training.views\
          \ import list_feature_requests\n    from otoflow_components.task import\
          \ log_task\n\n    with log_task():\n        gpu_limit, loaded_recipe = parse_gpu_count(accelerators),\
          \ Recipe.parse(recipe)\n        requests = list_feature_requests(DataSet.from_file(Path(dataset.path)),\
          \ loaded_recipe)\n        Path(extraction_gpus).write_text(str(count_extraction_gpus(open_store(),\
          \ requests, gpu_limit)))\n        Path(training_gpus).write_text(str(count_training_gpus(loaded_recipe,\
          \ gpu_limit)))\n\n"
        image: otoflow/components:0.3.0
pipelineInfo:
  name: allocate-gpus
root:
  dag:
    outputs:
      parameters:
        extraction_gpus:
          valueFromParameter:
            outputParameterKey: extraction_gpus
            producerSubtask: allocate-gpus
        training_gpus:
          valueFromParameter:
            outputParameterKey: training_gpus
            producerSubtask: allocate-gpus
    tasks:
      allocate-gpus:
        cachingOptions:
          enableCache: true
        componentRef:
          name: comp-allocate-gpus
        inputs:
          artifacts:
            dataset:
              componentInputArtifact: dataset
          parameters:
            accelerators:
              componentInputParameter: accelerators
            recipe:
              componentInputParameter: recipe
        taskInfo:
          name: allocate-gpus
  inputDefinitions:
    artifacts:
      dataset:
        artifactType:
          schemaTitle: system.Dataset
          schemaVersion: 0.0.1
        description: The data set's manifest.
    parameters:
      accelerators:
        description: The maximum number of GPUs for one task.
        parameterType: STRING
      recipe:
        description: A preset's name, or a recipe as YAML.
        parameterType: STRING
  outputDefinitions:
    parameters:
      extraction_gpus:
        parameterType: STRING
      training_gpus:
        parameterType: STRING
schemaVersion: 2.1.0
sdkVersion: kfp-2.18.2
