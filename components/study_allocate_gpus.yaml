# PIPELINE DEFINITION
# Name: study-allocate-gpus
# Description: Decide how many GPUs the task that runs some of a study's cells reserves.
# Inputs:
#    accelerators: str
#    share: str
# Outputs:
#    Output: str
components:
  comp-study-allocate-gpus:
    executorLabel: exec-study-allocate-gpus
    inputDefinitions:
      parameters:
        accelerators:
          description: The maximum number of GPUs for that task.
          parameterType: STRING
        share:
          description: The plan's key in the store and the cells' indices, separated
            by spaces.
          parameterType: STRING
    outputDefinitions:
      parameters:
        Output:
          parameterType: STRING
deploymentSpec:
  executors:
    exec-study-allocate-gpus:
      container:
        args:
        - --executor_input
        - '{{$}}'
        - --function_to_execute
        - study_allocate_gpus
        command:
        - sh
        - -ec
        - 'program_path=$(mktemp -d)


          printf "%s" "$0" > "$program_path/ephemeral_component.py"

          _KFP_RUNTIME=true python3 -m kfp.dsl.executor_main                         --component_module_path                         "$program_path/ephemeral_component.py"                         "$@"

          '
        - "\nimport kfp\nfrom kfp import dsl\nfrom kfp.dsl import *\nfrom typing import\
          \ *\n\ndef study_allocate_gpus(share: str, accelerators: str) -> str:\n\
          \    \"\"\"Decide how many GPUs the task that runs some of a study's cells\
          \ reserves.\n\n    Args:\n        share: The plan's key in the store and\
          \ the cells' indices, separated by spaces.\n        accelerators: The maximum\
          \ number of GPUs for that task.\n\n    Returns:\n        The number of GPUs,\
          \ which is 0 unless an unfinished cell fine-tunes.\n    \"\"\"\n    from\
          \ otoflow.storage.store import open_store\n    from otoflow.study.run import\
          \ count_trial_gpus, load_shard\n    from otoflow.training.gpu_allocation\
          \ import parse_gpu_count\n    from otoflow_components.task import log_task\n\
          \n    with log_task():\n        store = open_store()\n        study, trials\
          \ = load_shard(store, share)\n        return str(count_trial_gpus(store,\
          \ study, trials, parse_gpu_count(accelerators)))\n\n"
        image: otoflow/components:0.3.0
pipelineInfo:
  name: study-allocate-gpus
root:
  dag:
    outputs:
      parameters:
        Output:
          valueFromParameter:
            outputParameterKey: Output
            producerSubtask: study-allocate-gpus
    tasks:
      study-allocate-gpus:
        cachingOptions:
          enableCache: true
        componentRef:
          name: comp-study-allocate-gpus
        inputs:
          parameters:
            accelerators:
              componentInputParameter: accelerators
            share:
              componentInputParameter: share
        taskInfo:
          name: study-allocate-gpus
  inputDefinitions:
    parameters:
      accelerators:
        description: The maximum number of GPUs for that task.
        parameterType: STRING
      share:
        description: The plan's key in the store and the cells' indices, separated
          by spaces.
        parameterType: STRING
  outputDefinitions:
    parameters:
      Output:
        parameterType: STRING
schemaVersion: 2.1.0
sdkVersion: kfp-2.18.2
