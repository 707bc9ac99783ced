# PIPELINE DEFINITION
# Name: study-features
# Description: Cache, on a GPU, the features that a study's cells share.
# Inputs:
#    accelerators: str
#    plan: str
components:
  comp-study-features:
    executorLabel: exec-study-features
    inputDefinitions:
      parameters:
        accelerators:
          description: 1, or 0 to leave the features to the tasks that run the cells.
          parameterType: STRING
        plan:
          description: The plan's key in the store.
          parameterType: STRING
deploymentSpec:
  executors:
    exec-study-features:
      container:
        args:
        - --executor_input
        - '{{$}}'
        - --function_to_execute
        - study_features
        command:
        - sh
        - -ec
        - 'program_path=$(mktemp -d)


          printf "%s" "$0" > "$program_path/ephemeral_component.py"

          _KFP_RUNTIME=true python3 -m kfp.dsl.executor_main                         --component_module_path                         "$program_path/ephemeral_component.py"                         "$@"

          '
        - "\nimport kfp\nfrom kfp import dsl\nfrom kfp.dsl import *\nfrom typing import\
          \ *\n\ndef study_features(plan: str, accelerators: str) -> None:\n    \"\
          \"\"Cache, on a GPU, the features that a study's cells share.\n\n    Args:\n\
          \        plan: The plan's key in the store.\n        accelerators: 1, or\
          \ 0 to leave the features to the tasks that run the cells.\n    \"\"\"\n\
          \    from otoflow.storage.store import open_store\n    from otoflow.study.plan\
          \ import Study\n    from otoflow.study.run import cache_features\n    from\
          \ otoflow.training.gpu_allocation import parse_gpu_count\n    from otoflow_components.task\
          \ import log_task\n\n    with log_task():\n        if gpu_count := parse_gpu_count(accelerators):\n\
          \            store = open_store()\n            study = Study.load(store,\
          \ plan)\n            for recipe in dict.fromkeys(trial.recipe for trial\
          \ in study.trials):\n                cache_features(store, study, recipe,\
          \ gpu_count)\n\n"
        image: otoflow/components:0.3.0
pipelineInfo:
  name: study-features
root:
  dag:
    tasks:
      study-features:
        cachingOptions:
          enableCache: true
        componentRef:
          name: comp-study-features
        inputs:
          parameters:
            accelerators:
              componentInputParameter: accelerators
            plan:
              componentInputParameter: plan
        taskInfo:
          name: study-features
  inputDefinitions:
    parameters:
      accelerators:
        description: 1, or 0 to leave the features to the tasks that run the cells.
        parameterType: STRING
      plan:
        description: The plan's key in the store.
        parameterType: STRING
schemaVersion: 2.1.0
sdkVersion: kfp-2.18.2
