# PIPELINE DEFINITION
# Name: augment
# Description: Make seeded views of the training images, and cache their features in the artifact store.
# Inputs:
#    accelerators: str [Default: '0']
#    dataset: system.Dataset
#    recipe: str
# Outputs:
#    preview: system.HTML
#    views: system.Dataset
components:
  comp-augment:
    executorLabel: exec-augment
    inputDefinitions:
      artifacts:
        dataset:
          artifactType:
            schemaTitle: system.Dataset
            schemaVersion: 0.0.1
          description: The data set's manifest.
      parameters:
        accelerators:
          defaultValue: '0'
          description: The maximum number of GPUs. At most one is used.
          isOptional: true
          parameterType: STRING
        recipe:
          description: A preset's name, or a recipe as YAML.
          parameterType: STRING
    outputDefinitions:
      artifacts:
        preview:
          artifactType:
            schemaTitle: system.HTML
            schemaVersion: 0.0.1
        views:
          artifactType:
            schemaTitle: system.Dataset
            schemaVersion: 0.0.1
deploymentSpec:
  executors:
    exec-augment:
      container:
        args:
        - --executor_input
        - '{{$}}'
        - --function_to_execute
        - augment
        command:
        - sh
        - -ec
        - 'program_path=$(mktemp -d)


          printf "%s" "$0" > "$program_path/ephemeral_component.py"

          _KFP_RUNTIME=true python3 -m kfp.dsl.executor_main                         --component_module_path                         "$program_path/ephemeral_component.py"                         "$@"

          '
        - "\nimport kfp\nfrom kfp import dsl\nfrom kfp.dsl import *\nfrom typing import\
          \ *\n\ndef augment(\n    dataset: dsl.Input[dsl.Dataset],\n    recipe: str,\n\
          \    views: dsl.Output[dsl.Dataset],\n    preview: dsl.Output[dsl.HTML],\n\
          \    accelerators: str = \"0\",\n) -> None:\n    \"\"\"Make seeded views\
          \ of the training images, and cache their features in the artifact store.\n\
          \n    Args:\n        dataset: The data set's manifest.\n        recipe:\
          \ A preset's name, or a recipe as YAML.\n        views: Which views were\
          \ cached.\n        preview: A sheet of example views.\n        accelerators:\
          \ The maximum number of GPUs. At most one is used.\n    \"\"\"\n    from\
          \ pathlib import Path\n\n    from otoflow.config.recipe import Recipe\n\
          \    from otoflow.data.dataset import DataSet\n    from otoflow.storage.store\
          \ import open_store\n    from otoflow.training.gpu_allocation import parse_gpu_count\n\
          \    from otoflow.training.views import prepare_views, render_view_preview\n\
          \    from otoflow_components.task import log_task\n\n    with log_task():\n\
          \        store, loaded_dataset = open_store(), DataSet.from_file(Path(dataset.path))\n\
          \        view_manifest = prepare_views(\n            store, loaded_dataset,\
          \ Recipe.parse(recipe), parse_gpu_count(accelerators)\n        )\n     \
          \   Path(views.path).write_bytes(view_manifest.to_json())\n        Path(preview.path).write_text(render_view_preview(store,\
          \ loaded_dataset, view_manifest), \"utf-8\")\n\n"
        image: otoflow/components:0.3.0
pipelineInfo:
  name: augment
root:
  dag:
    outputs:
      artifacts:
        preview:
          artifactSelectors:
          - outputArtifactKey: preview
            producerSubtask: augment
        views:
          artifactSelectors:
          - outputArtifactKey: views
            producerSubtask: augment
    tasks:
      augment:
        cachingOptions:
          enableCache: true
        componentRef:
          name: comp-augment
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
          name: augment
  inputDefinitions:
    artifacts:
      dataset:
        artifactType:
          schemaTitle: system.Dataset
          schemaVersion: 0.0.1
        description: The data set's manifest.
    parameters:
      accelerators:
        defaultValue: '0'
        description: The maximum number of GPUs. At most one is used.
        isOptional: true
        parameterType: STRING
      recipe:
        description: A preset's name, or a recipe as YAML.
        parameterType: STRING
  outputDefinitions:
    artifacts:
      preview:
        artifactType:
          schemaTitle: system.HTML
          schemaVersion: 0.0.1
      views:
        artifactType:
          schemaTitle: system.Dataset
          schemaVersion: 0.0.1
schemaVersion: 2.1.0
sdkVersion: kfp-2.18.2
