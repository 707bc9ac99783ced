# PIPELINE DEFINITION
# Name: register
# Description: Record the model in MLflow as the next version, aliased challenger.
# Inputs:
#    model: system.Model
#    run_id: str [Default: '']
# Outputs:
#    Output: str
components:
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
pipelineInfo:
  name: register
root:
  dag:
    outputs:
      parameters:
        Output:
          valueFromParameter:
            outputParameterKey: Output
            producerSubtask: register
    tasks:
      register:
        cachingOptions:
          enableCache: true
        componentRef:
          name: comp-register
        inputs:
          artifacts:
            model:
              componentInputArtifact: model
          parameters:
            run_id:
              componentInputParameter: run_id
        taskInfo:
          name: register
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
schemaVersion: 2.1.0
sdkVersion: kfp-2.18.2
