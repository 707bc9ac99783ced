# PIPELINE DEFINITION
# Name: study-plan
# Description: Ingest the images, check every cell of a study, and distribute the cells among tasks.
# Inputs:
#    accelerators: str [Default: '0']
#    labels: str
#    mapping: str
#    name: str
#    rater: str
#    recipe: str
#    settings: str
#    site_labels: dict
#    sites: dict
#    sources: list
#    tasks: int
#    taxonomy: str
# Outputs:
#    Output: list
#    extraction_gpus: str
#    plan: str
components:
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
deploymentSpec:
  executors:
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
pipelineInfo:
  name: study-plan
root:
  dag:
    outputs:
      parameters:
        Output:
          valueFromParameter:
            outputParameterKey: Output
            producerSubtask: study-plan
        extraction_gpus:
          valueFromParameter:
            outputParameterKey: extraction_gpus
            producerSubtask: study-plan
        plan:
          valueFromParameter:
            outputParameterKey: plan
            producerSubtask: study-plan
    tasks:
      study-plan:
        cachingOptions:
          enableCache: true
        componentRef:
          name: comp-study-plan
        inputs:
          parameters:
            accelerators:
              componentInputParameter: accelerators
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
        taskInfo:
          name: study-plan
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
        description: A preset's name, a recipe as YAML, or empty for the study's own.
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
        description: The maximum number of tasks that the cells are distributed among.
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
schemaVersion: 2.1.0
sdkVersion: kfp-2.18.2
