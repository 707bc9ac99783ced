# PIPELINE DEFINITION
# Name: otoflow-study-gpu
# Description: Run a comparison on pooled images, and log its report to MLflow. It is not private.
# Inputs:
#    accelerator_count: str [Default: '1']
#    accelerator_type: str [Default: 'nvidia.com/gpu']
#    labels: str [Default: '']
#    mapping: str [Default: '']
#    name: str
#    rater: str [Default: '']
#    recipe: str [Default: '']
#    settings: str [Default: '']
#    site_labels: dict [Default: {}]
#    sites: dict [Default: {}]
#    sources: list [Default: []]
#    tasks: int [Default: 10.0]
#    taxonomy: str [Default: '']
# Outputs:
#    Output: str
components:
  comp-for-loop-1:
    dag:
      tasks:
        study-allocate-gpus:
          cachingOptions: {}
          componentRef:
            name: comp-study-allocate-gpus
          inputs:
            parameters:
              accelerators:
                componentInputParameter: pipelinechannel--accelerator_count
              share:
                componentInputParameter: pipelinechannel--study-plan-Output-loop-item
          retryPolicy:
            backoffDuration: 30s
            backoffFactor: 2.0
            backoffMaxDuration: 31449600s
            maxRetryCount: 2
          taskInfo:
            name: study-allocate-gpus
        study-cells:
          cachingOptions: {}
          componentRef:
            name: comp-study-cells
          dependentTasks:
          - study-allocate-gpus
          inputs:
            parameters:
              accelerator_count:
                runtimeValue:
                  constant: '{{$.inputs.parameters[''pipelinechannel--study-allocate-gpus-Output'']}}'
              accelerator_type:
                runtimeValue:
                  constant: '{{$.inputs.parameters[''pipelinechannel--accelerator_type'']}}'
              accelerators:
                taskOutputParameter:
                  outputParameterKey: Output
                  producerTask: study-allocate-gpus
              pipelinechannel--accelerator_type:
                componentInputParameter: pipelinechannel--accelerator_type
              pipelinechannel--study-allocate-gpus-Output:
                taskOutputParameter:
                  outputParameterKey: Output
                  producerTask: study-allocate-gpus
              share:
                componentInputParameter: pipelinechannel--study-plan-Output-loop-item
          retryPolicy:
            backoffDuration: 30s
            backoffFactor: 2.0
            backoffMaxDuration: 31449600s
            maxRetryCount: 5
          taskInfo:
            name: study-cells
    inputDefinitions:
      parameters:
        pipelinechannel--accelerator_count:
          parameterType: STRING
        pipelinechannel--accelerator_type:
          parameterType: STRING
        pipelinechannel--study-plan-Output:
          parameterType: LIST
        pipelinechannel--study-plan-Output-loop-item:
          parameterType: STRING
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
  comp-study-plan:
    executorLabel: exec-study-plan
    inputDefinitions:
      parameters:
        accelerators:
          defaultValue: '0'
          description: The maximum number of GPUs for one of the later tasks.
          isOptional: true
          parameterType: STRING
        labels:
          description: The address of one label file for all images, or empty.
          parameterType: STRING
        mapping:
          description: What unknown names in the labels mean, as YAML.
          parameterType: STRING
        name:
          description: backbones, federation, privacy, transfer or leakage.
          parameterType: STRING
        rater:
          description: Whose labels to use, or empty for the consensus.
          parameterType: STRING
        recipe:
          description: A preset's name, a recipe as YAML, or empty for the study's
            own.
          parameterType: STRING
        settings:
          description: The study's settings as YAML.
          parameterType: STRING
        site_labels:
          description: Label files' addresses, by their hospitals' names.
          parameterType: STRUCT
        sites:
          description: Further sources, by their hospitals' names.
          parameterType: STRUCT
        sources:
          description: Directories, zip archives or s3://bucket/prefix addresses.
          parameterType: LIST
        tasks:
          description: The maximum number of tasks that the cells are distributed
            among.
          parameterType: NUMBER_INTEGER
        taxonomy:
          description: A taxonomy as YAML, or empty for the built-in one.
          parameterType: STRING
    outputDefinitions:
      parameters:
        Output:
          parameterType: LIST
        extraction_gpus:
          parameterType: STRING
        plan:
          parameterType: STRING
  comp-study-report:
    executorLabel: exec-study-report
    inputDefinitions:
      parameters:
        plan:
          description: The plan's key in the store.
          parameterType: STRING
    outputDefinitions:
      artifacts:
        report:
          artifactType:
            schemaTitle: system.HTML
            schemaVersion: 0.0.1
        results:
          artifactType:
            schemaTitle: system.Artifact
            schemaVersion: 0.0.1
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
        resources:
          cpuLimit: 8.0
          cpuRequest: 0.25
          memoryRequest: 2.147483648
          resourceCpuLimit: '8'
          resourceCpuRequest: 250m
          resourceMemoryRequest: 2Gi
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
        image: otoflow/components:0.3.0-cuda
        resources:
          accelerator:
            resourceCount: '{{$.inputs.parameters[''pipelinechannel--study-allocate-gpus-Output'']}}'
            resourceType: '{{$.inputs.parameters[''pipelinechannel--accelerator_type'']}}'
          cpuLimit: 8.0
          cpuRequest: 0.25
          memoryRequest: 4.294967296
          resourceCpuLimit: '8'
          resourceCpuRequest: 250m
          resourceMemoryRequest: 4Gi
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
        image: otoflow/components:0.3.0-cuda
        resources:
          accelerator:
            resourceCount: '{{$.inputs.parameters[''pipelinechannel--study-plan-extraction_gpus'']}}'
            resourceType: '{{$.inputs.parameters[''pipelinechannel--accelerator_type'']}}'
          cpuLimit: 8.0
          cpuRequest: 0.25
          memoryRequest: 4.294967296
          resourceCpuLimit: '8'
          resourceCpuRequest: 250m
          resourceMemoryRequest: 4Gi
    exec-study-plan:
      container:
        args:
        - --executor_input
        - '{{$}}'
        - --function_to_execute
        - study_plan
        command:
        - sh
        - -ec
        - 'program_path=$(mktemp -d)


          printf "%s" "$0" > "$program_path/ephemeral_component.py"

          _KFP_RUNTIME=true python3 -m kfp.dsl.executor_main                         --component_module_path                         "$program_path/ephemeral_component.py"                         "$@"

          '
        - "\nimport kfp\nfrom kfp import dsl\nfrom kfp.dsl import *\nfrom typing import\
          \ *\n\ndef study_plan(\n    name: str,\n    sources: list[str],\n    sites:\
          \ dict,\n    labels: str,\n    site_labels: dict,\n    recipe: str,\n  \
          \  taxonomy: str,\n    mapping: str,\n    rater: str,\n    settings: str,\n\
          \    tasks: int,\n    plan: dsl.OutputPath(str),  # type: ignore[valid-type]\n\
          \    extraction_gpus: dsl.OutputPath(str),  # type: ignore[valid-type]\n\
          \    accelerators: str = \"0\",\n) -> list[str]:\n    \"\"\"Ingest the images,\
          \ check every cell of a study, and distribute the cells among tasks.\n\n\
          \    Args:\n        name: backbones, federation, privacy, transfer or leakage.\n\
          \        sources: Directories, zip archives or s3://bucket/prefix addresses.\n\
          \        sites: Further sources, by their hospitals' names.\n        labels:\
          \ The address of one label file for all images, or empty.\n        site_labels:\
          \ Label files' addresses, by their hospitals' names.\n        recipe: A\
          \ preset's name, a recipe as YAML, or empty for the study's own.\n     \
          \   taxonomy: A taxonomy as YAML, or empty for the built-in one.\n     \
          \   mapping: What unknown names in the labels mean, as YAML.\n        rater:\
          \ Whose labels to use, or empty for the consensus.\n        settings: The\
          \ study's settings as YAML.\n        tasks: The maximum number of tasks\
          \ that the cells are distributed among.\n        plan: The plan's key in\
          \ the store.\n        extraction_gpus: 1 if a GPU is to compute the cells'\
          \ features, otherwise 0.\n        accelerators: The maximum number of GPUs\
          \ for one of the later tasks.\n\n    Returns:\n        For each task, the\
          \ plan's key and its cells' indices. kfp.local loops only over an unnamed\
          \ output,\n        and passes no other output to a loop.\n    \"\"\"\n \
          \   from pathlib import Path\n\n    from otoflow.networks.devices import\
          \ use_gpus\n    from otoflow.storage.store import open_store\n    from otoflow.study.plan\
          \ import Study, StudyRequest\n    from otoflow.study.run import cache_features,\
          \ list_study_feature_requests\n    from otoflow.training.gpu_allocation\
          \ import count_extraction_gpus, parse_gpu_count\n    from otoflow_components.task\
          \ import log_task\n\n    with log_task(), use_gpus(0):\n        gpu_limit\
          \ = parse_gpu_count(accelerators)\n        request_values = {\n        \
          \    \"name\": name,\n            \"sources\": sources,\n            \"\
          sites\": sites,\n            \"labels\": labels,\n            \"recipe\"\
          : recipe,\n            \"site_labels\": site_labels,\n            \"taxonomy\"\
          : taxonomy,\n            \"mapping\": mapping,\n            \"rater\": rater,\n\
          \            \"settings\": settings,\n        }\n        store = open_store()\n\
          \        study = Study.from_request(store, StudyRequest.from_values(request_values,\
          \ \"the study\"))\n        shards = study.partition_trials(tasks)\n    \
          \    recipes = {cell.recipe for cell in study.trials}\n        gpu_count\
          \ = count_extraction_gpus(store, list_study_feature_requests(study, recipes),\
          \ gpu_limit)\n        Path(extraction_gpus).write_text(str(gpu_count))\n\
          \        if len(recipes) == 1 and not gpu_count:  # Otherwise each task\
          \ would compute the same features.\n            cache_features(store, study,\
          \ recipes.pop())\n        plan_key = study.save(store)\n        Path(plan).write_text(plan_key)\n\
          \        return [\" \".join(map(str, (plan_key, *cell_indices))) for cell_indices\
          \ in shards]\n\n"
        image: otoflow/components:0.3.0
        resources:
          cpuLimit: 8.0
          cpuRequest: 0.25
          memoryRequest: 4.294967296
          resourceCpuLimit: '8'
          resourceCpuRequest: 250m
          resourceMemoryRequest: 4Gi
    exec-study-report:
      container:
        args:
        - --executor_input
        - '{{$}}'
        - --function_to_execute
        - study_report
        command:
        - sh
        - -ec
        - 'program_path=$(mktemp -d)


          printf "%s" "$0" > "$program_path/ephemeral_component.py"

          _KFP_RUNTIME=true python3 -m kfp.dsl.executor_main                         --component_module_path                         "$program_path/ephemeral_component.py"                         "$@"

          '
        - "\nimport kfp\nfrom kfp import dsl\nfrom kfp.dsl import *\nfrom typing import\
          \ *\n\ndef study_report(plan: str, report: dsl.Output[dsl.HTML], results:\
          \ dsl.Output[dsl.Artifact]) -> str:\n    \"\"\"Write a finished study's\
          \ report, and log it to MLflow.\n\n    Args:\n        plan: The plan's key\
          \ in the store.\n        report: Tables and plots.\n        results: The\
          \ figures as JSON.\n\n    Returns:\n        The study's run in MLflow.\n\
          \    \"\"\"\n    import shutil\n    import tempfile\n    from pathlib import\
          \ Path\n\n    from otoflow.storage.store import open_store\n    from otoflow.study.plan\
          \ import Study\n    from otoflow.study.report import REPORT_FILE, RESULTS_FILE,\
          \ write_report\n    from otoflow_components.task import log_task\n\n   \
          \ with log_task(), tempfile.TemporaryDirectory() as directory:\n       \
          \ store = open_store()\n        report_files = write_report(store, Study.load(store,\
          \ plan), Path(directory))\n        shutil.copyfile(report_files.directory\
          \ / REPORT_FILE, report.path)\n        shutil.copyfile(report_files.directory\
          \ / RESULTS_FILE, results.path)\n        return report_files.run_id\n\n"
        image: otoflow/components:0.3.0
        resources:
          cpuLimit: 8.0
          cpuRequest: 0.25
          memoryRequest: 2.147483648
          resourceCpuLimit: '8'
          resourceCpuRequest: 250m
          resourceMemoryRequest: 2Gi
pipelineInfo:
  description: Run a comparison on pooled images, and log its report to MLflow. It
    is not private.
  name: otoflow-study-gpu
root:
  dag:
    outputs:
      parameters:
        Output:
          valueFromParameter:
            outputParameterKey: Output
            producerSubtask: study-report
    tasks:
      for-loop-1:
        componentRef:
          name: comp-for-loop-1
        dependentTasks:
        - study-features
        - study-plan
        inputs:
          parameters:
            pipelinechannel--accelerator_count:
              componentInputParameter: accelerator_count
            pipelinechannel--accelerator_type:
              componentInputParameter: accelerator_type
            pipelinechannel--study-plan-Output:
              taskOutputParameter:
                outputParameterKey: Output
                producerTask: study-plan
        parameterIterator:
          itemInput: pipelinechannel--study-plan-Output-loop-item
          items:
            inputParameter: pipelinechannel--study-plan-Output
        taskInfo:
          name: for-loop-1
      study-features:
        cachingOptions: {}
        componentRef:
          name: comp-study-features
        dependentTasks:
        - study-plan
        inputs:
          parameters:
            accelerator_count:
              runtimeValue:
                constant: '{{$.inputs.parameters[''pipelinechannel--study-plan-extraction_gpus'']}}'
            accelerator_type:
              runtimeValue:
                constant: '{{$.inputs.parameters[''pipelinechannel--accelerator_type'']}}'
            accelerators:
              taskOutputParameter:
                outputParameterKey: extraction_gpus
                producerTask: study-plan
            pipelinechannel--accelerator_type:
              componentInputParameter: accelerator_type
            pipelinechannel--study-plan-extraction_gpus:
              taskOutputParameter:
                outputParameterKey: extraction_gpus
                producerTask: study-plan
            plan:
              taskOutputParameter:
                outputParameterKey: plan
                producerTask: study-plan
        retryPolicy:
          backoffDuration: 30s
          backoffFactor: 2.0
          backoffMaxDuration: 31449600s
          maxRetryCount: 5
        taskInfo:
          name: study-features
      study-plan:
        cachingOptions: {}
        componentRef:
          name: comp-study-plan
        inputs:
          parameters:
            accelerators:
              componentInputParameter: accelerator_count
            labels:
              componentInputParameter: labels
            mapping:
              componentInputParameter: mapping
            name:
              componentInputParameter: name
            rater:
              componentInputParameter: rater
            recipe:
              componentInputParameter: recipe
            settings:
              componentInputParameter: settings
            site_labels:
              componentInputParameter: site_labels
            sites:
              componentInputParameter: sites
            sources:
              componentInputParameter: sources
            tasks:
              componentInputParameter: tasks
            taxonomy:
              componentInputParameter: taxonomy
        retryPolicy:
          backoffDuration: 30s
          backoffFactor: 2.0
          backoffMaxDuration: 31449600s
          maxRetryCount: 2
        taskInfo:
          name: study-plan
      study-report:
        cachingOptions: {}
        componentRef:
          name: comp-study-report
        dependentTasks:
        - for-loop-1
        - study-plan
        inputs:
          parameters:
            plan:
              taskOutputParameter:
                outputParameterKey: plan
                producerTask: study-plan
        retryPolicy:
          backoffDuration: 30s
          backoffFactor: 2.0
          backoffMaxDuration: 31449600s
          maxRetryCount: 2
        taskInfo:
          name: study-report
  inputDefinitions:
    parameters:
      accelerator_count:
        defaultValue: '1'
        description: 'GPUs for each of those pods that fine-tunes. One more pod first
          extracts

          features on one GPU. Only the pipeline otoflow-study-gpu reserves any.'
        isOptional: true
        parameterType: STRING
      accelerator_type:
        defaultValue: nvidia.com/gpu
        description: The GPUs' Kubernetes resource name.
        isOptional: true
        parameterType: STRING
      labels:
        defaultValue: ''
        description: A label file's address. Leave it empty for class directories
          or each source's labels.csv.
        isOptional: true
        parameterType: STRING
      mapping:
        defaultValue: ''
        description: 'What unknown label names mean, as YAML, such as "Cholestatoma:
          cholesteatoma".'
        isOptional: true
        parameterType: STRING
      name:
        description: backbones, federation, privacy, transfer or leakage.
        parameterType: STRING
      rater:
        defaultValue: ''
        description: Whose labels to train on. Leave it empty for the consensus.
        isOptional: true
        parameterType: STRING
      recipe:
        defaultValue: ''
        description: A preset's name, or a recipe as YAML. Leave it empty for the
          study's own.
        isOptional: true
        parameterType: STRING
      settings:
        defaultValue: ''
        description: 'The study''s settings as YAML, such as {folds: 10}.'
        isOptional: true
        parameterType: STRING
      site_labels:
        defaultValue: {}
        description: 'Instead, each site''s label file, such as {"north": "s3://images/north.csv"}.'
        isOptional: true
        parameterType: STRUCT
      sites:
        defaultValue: {}
        description: 'Further sources by their hospitals'' names, such as {"north":
          "s3://images/north"}.'
        isOptional: true
        parameterType: STRUCT
      sources:
        defaultValue: []
        description: Where the images are, such as ["s3://images/clinic"].
        isOptional: true
        parameterType: LIST
      tasks:
        defaultValue: 10.0
        description: The maximum number of pods that the cells are distributed among.
        isOptional: true
        parameterType: NUMBER_INTEGER
      taxonomy:
        defaultValue: ''
        description: A taxonomy as YAML. Leave it empty for the built-in one.
        isOptional: true
        parameterType: STRING
  outputDefinitions:
    parameters:
      Output:
        parameterType: STRING
schemaVersion: 2.1.0
sdkVersion: kfp-2.18.2
---
platforms:
  kubernetes:
    deploymentSpec:
      executors:
        exec-study-allocate-gpus:
          configMapAsEnv:
          - configMapName: otoflow-pipeline
            configMapNameParameter:
              runtimeValue:
                constant: otoflow-pipeline
            keyToEnv:
            - configMapKey: OTOFLOW_STORE
              envVar: OTOFLOW_STORE
            - configMapKey: AWS_ENDPOINT_URL
              envVar: AWS_ENDPOINT_URL
            - configMapKey: MLFLOW_TRACKING_URI
              envVar: MLFLOW_TRACKING_URI
            optional: false
          secretAsEnv:
          - keyToEnv:
            - envVar: AWS_ACCESS_KEY_ID
              secretKey: AWS_ACCESS_KEY_ID
            - envVar: AWS_SECRET_ACCESS_KEY
              secretKey: AWS_SECRET_ACCESS_KEY
            - envVar: MLFLOW_TRACKING_USERNAME
              secretKey: MLFLOW_TRACKING_USERNAME
            - envVar: MLFLOW_TRACKING_PASSWORD
              secretKey: MLFLOW_TRACKING_PASSWORD
            optional: false
            secretName: otoflow-pipeline
            secretNameParameter:
              runtimeValue:
                constant: otoflow-pipeline
        exec-study-cells:
          configMapAsEnv:
          - configMapName: otoflow-pipeline
            configMapNameParameter:
              runtimeValue:
                constant: otoflow-pipeline
            keyToEnv:
            - configMapKey: OTOFLOW_STORE
              envVar: OTOFLOW_STORE
            - configMapKey: AWS_ENDPOINT_URL
              envVar: AWS_ENDPOINT_URL
            - configMapKey: MLFLOW_TRACKING_URI
              envVar: MLFLOW_TRACKING_URI
            optional: false
          secretAsEnv:
          - keyToEnv:
            - envVar: AWS_ACCESS_KEY_ID
              secretKey: AWS_ACCESS_KEY_ID
            - envVar: AWS_SECRET_ACCESS_KEY
              secretKey: AWS_SECRET_ACCESS_KEY
            - envVar: MLFLOW_TRACKING_USERNAME
              secretKey: MLFLOW_TRACKING_USERNAME
            - envVar: MLFLOW_TRACKING_PASSWORD
              secretKey: MLFLOW_TRACKING_PASSWORD
            optional: false
            secretName: otoflow-pipeline
            secretNameParameter:
              runtimeValue:
                constant: otoflow-pipeline
          tolerations:
          - key: nvidia.com/gpu
            operator: Exists
        exec-study-features:
          configMapAsEnv:
          - configMapName: otoflow-pipeline
            configMapNameParameter:
              runtimeValue:
                constant: otoflow-pipeline
            keyToEnv:
            - configMapKey: OTOFLOW_STORE
              envVar: OTOFLOW_STORE
            - configMapKey: AWS_ENDPOINT_URL
              envVar: AWS_ENDPOINT_URL
            - configMapKey: MLFLOW_TRACKING_URI
              envVar: MLFLOW_TRACKING_URI
            optional: false
          secretAsEnv:
          - keyToEnv:
            - envVar: AWS_ACCESS_KEY_ID
              secretKey: AWS_ACCESS_KEY_ID
            - envVar: AWS_SECRET_ACCESS_KEY
              secretKey: AWS_SECRET_ACCESS_KEY
            - envVar: MLFLOW_TRACKING_USERNAME
              secretKey: MLFLOW_TRACKING_USERNAME
            - envVar: MLFLOW_TRACKING_PASSWORD
              secretKey: MLFLOW_TRACKING_PASSWORD
            optional: false
            secretName: otoflow-pipeline
            secretNameParameter:
              runtimeValue:
                constant: otoflow-pipeline
          tolerations:
          - key: nvidia.com/gpu
            operator: Exists
        exec-study-plan:
          configMapAsEnv:
          - configMapName: otoflow-pipeline
            configMapNameParameter:
              runtimeValue:
                constant: otoflow-pipeline
            keyToEnv:
            - configMapKey: OTOFLOW_STORE
              envVar: OTOFLOW_STORE
            - configMapKey: AWS_ENDPOINT_URL
              envVar: AWS_ENDPOINT_URL
            - configMapKey: MLFLOW_TRACKING_URI
              envVar: MLFLOW_TRACKING_URI
            optional: false
          secretAsEnv:
          - keyToEnv:
            - envVar: AWS_ACCESS_KEY_ID
              secretKey: AWS_ACCESS_KEY_ID
            - envVar: AWS_SECRET_ACCESS_KEY
              secretKey: AWS_SECRET_ACCESS_KEY
            - envVar: MLFLOW_TRACKING_USERNAME
              secretKey: MLFLOW_TRACKING_USERNAME
            - envVar: MLFLOW_TRACKING_PASSWORD
              secretKey: MLFLOW_TRACKING_PASSWORD
            optional: false
            secretName: otoflow-pipeline
            secretNameParameter:
              runtimeValue:
                constant: otoflow-pipeline
        exec-study-report:
          configMapAsEnv:
          - configMapName: otoflow-pipeline
            configMapNameParameter:
              runtimeValue:
                constant: otoflow-pipeline
            keyToEnv:
            - configMapKey: OTOFLOW_STORE
              envVar: OTOFLOW_STORE
            - configMapKey: AWS_ENDPOINT_URL
              envVar: AWS_ENDPOINT_URL
            - configMapKey: MLFLOW_TRACKING_URI
              envVar: MLFLOW_TRACKING_URI
            optional: false
          secretAsEnv:
          - keyToEnv:
            - envVar: AWS_ACCESS_KEY_ID
              secretKey: AWS_ACCESS_KEY_ID
            - envVar: AWS_SECRET_ACCESS_KEY
              secretKey: AWS_SECRET_ACCESS_KEY
            - envVar: MLFLOW_TRACKING_USERNAME
              secretKey: MLFLOW_TRACKING_USERNAME
            - envVar: MLFLOW_TRACKING_PASSWORD
              secretKey: MLFLOW_TRACKING_PASSWORD
            optional: false
            secretName: otoflow-pipeline
            secretNameParameter:
              runtimeValue:
                constant: otoflow-pipeline
