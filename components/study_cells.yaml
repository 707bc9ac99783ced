# PIPELINE DEFINITION
# Name: study-cells
# Description: Train and test some of a study's cells, skipping those that are finished.
# Inputs:
#    accelerator_type: str [Default: '']
#    accelerators: str [Default: '0']
#    share: str
# Outputs:
#    Output: int
components:
  comp-study-cells:
    executorLabel: exec-study-cells
    inputDefinitions:
      parameters:
        accelerator_type:
          defaultValue: ''
          description: Their resource name. KFP passes a loop only what a task in
            it takes as input.
          isOptional: true
          parameterType: STRING
        accelerators:
          defaultValue: '0'
          description: How many GPUs to fine-tune on.
          isOptional: true
          parameterType: STRING
        share:
          description: The plan's key in the store and the cells' indices, separated
            by spaces.
          parameterType: STRING
    outputDefinitions:
      parameters:
        Output:
          parameterType: NUMBER_INTEGER
deploymentSpec:
  executors:
    exec-study-cells:
      container:
        args:
        - --executor_input
        - '{{$}}'
        - --function_to_execute
        - study_cells
        command:
        - sh
        - -ec
        - 'program_path=$(mktemp -d)


          printf "%s" "$0" > "$program_path/ephemeral_component.py"

          _KFP_RUNTIME=true python3 -m kfp.dsl.executor_main                         --component_module_path                         "$program_path/ephemeral_component.py"                         "$@"

          '
        - "\nimport kfp\nfrom kfp import dsl\nfrom kfp.dsl import *\nfrom typing import\
          \ *\n\ndef study_cells(share: str, accelerators: str = \"0\", accelerator_type:\
          \ str = \"\") -> int:\n    \"\"\"Train and test some of a study's cells,\
          \ skipping those that are finished.\n\n    Args:\n        share: The plan's\
          \ key in the store and the cells' indices, separated by spaces.\n      \
          \  accelerators: How many GPUs to fine-tune on.\n        accelerator_type:\
          \ Their resource name. KFP passes a loop only what a task in it takes as\
          \ input.\n\n    Returns:\n        How many cells were not finished before.\n\
          \    \"\"\"\n    from otoflow.networks.devices import use_gpus\n    from\
          \ otoflow.storage.store import open_store\n    from otoflow.study.run import\
          \ load_shard, run_trials\n    from otoflow.training.gpu_allocation import\
          \ parse_gpu_count\n    from otoflow_components.task import log_task\n\n\
          \    with log_task():\n        store, gpu_count = open_store(), parse_gpu_count(accelerators)\n\
          \        study, trials = load_shard(store, share)\n        with use_gpus(gpu_count):\n\
          \            return run_trials(store, study, trials, gpu_count)\n\n"
        image: otoflow/components:0.3.0
pipelineInfo:
  name: study-cells
root:
  dag:
    outputs:
      parameters:
        Output:
          valueFromParameter:
            outputParameterKey: Output
            producerSubtask: study-cells
    tasks:
      study-cells:
        cachingOptions:
          enableCache: true
        componentRef:
          name: comp-study-cells
        inputs:
          parameters:
            accelerator_type:
              componentInputParameter: accelerator_type
            accelerators:
              componentInputParameter: accelerators
            share:
              componentInputParameter: share
        taskInfo:
          name: study-cells
  inputDefinitions:
    parameters:
      accelerator_type:
        defaultValue: ''
        description: Their resource name. KFP passes a loop only what a task in it
          takes as input.
        isOptional: true
        parameterType: STRING
      accelerators:
        defaultValue: '0'
        description: How many GPUs to fine-tune on.
        isOptional: true
        parameterType: STRING
      share:
        description: The plan's key in the store and the cells' indices, separated
          by spaces.
        parameterType: STRING
  outputDefinitions:
    parameters:
      Output:
        parameterType: NUMBER_INTEGER
schemaVersion: 2.1.0
sdkVersion: kfp-2.18.2
