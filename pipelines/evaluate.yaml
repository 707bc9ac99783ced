# PIPELINE DEFINITION
# Name: otoflow-evaluate
# Description: Score a version on labelled images. A challenger's result is stored as evidence for the gate.
# Inputs:
#    corrections: str [Default: '']
#    labels: str [Default: '']
#    mapping: str [Default: '']
#    model: str [Default: 'champion']
#    rater: str [Default: '']
#    site: str [Default: '']
#    sources: list
components:
  comp-evaluate-version:
    executorLabel: exec-evaluate-version
    inputDefinitions:
      parameters:
        corrections:
          defaultValue: ''
          description: The address of a label file that overlays those labels, or
            empty.
          isOptional: true
          parameterType: STRING
        labels:
          defaultValue: ''
          description: A label file's address, or empty for class directories and
            each source's labels.csv.
          isOptional: true
          parameterType: STRING
        mapping:
          defaultValue: ''
          description: What unknown names in the labels mean, as YAML.
          isOptional: true
          parameterType: STRING
        model:
          defaultValue: champion
          description: champion, challenger or a version's number.
          isOptional: true
          parameterType: STRING
        rater:
          defaultValue: ''
          description: Whose labels to use, or empty for the consensus.
          isOptional: true
          parameterType: STRING
        site:
          defaultValue: ''
          description: The site whose answers to count, or empty for the base model's.
          isOptional: true
          parameterType: STRING
        sources:
          description: Directories, zip archives or s3://bucket/prefix addresses.
          parameterType: LIST
    outputDefinitions:
      artifacts:
        metrics:
          artifactType:
            schemaTitle: system.Metrics
            schemaVersion: 0.0.1
        report:
          artifactType:
            schemaTitle: system.HTML
            schemaVersion: 0.0.1
        summary:
          artifactType:
            schemaTitle: system.Artifact
            schemaVersion: 0.0.1
deploymentSpec:
  executors:
    exec-evaluate-version:
      container:
        args:
        - --executor_input
        - '{{$}}'
        - --function_to_execute
        - evaluate_version
        command:
        - sh
        - -ec
        - 'program_path=$(mktemp -d)


          printf "%s" "$0" > "$program_path/ephemeral_component.py"

          _KFP_RUNTIME=true python3 -m kfp.dsl.executor_main                         --component_module_path                         "$program_path/ephemeral_component.py"                         "$@"

          '
        - "\nimport kfp\nfrom kfp import dsl\nfrom kfp.dsl import *\nfrom typing import\
          \ *\n\ndef evaluate_version(\n    sources: list[str],\n    summary: dsl.Output[dsl.Artifact],\n\
          \    metrics: dsl.Output[dsl.Metrics],\n    report: dsl.Output[dsl.HTML],\n\
          \    labels: str = \"\",\n    model: str = \"champion\",\n    site: str\
          \ = \"\",\n    mapping: str = \"\",\n    rater: str = \"\",\n    corrections:\
          \ str = \"\",\n) -> None:\n    \"\"\"Count a version's served answers on\
          \ labelled images, with a verdict for each finding at each site.\n\n   \
          \ Args:\n        sources: Directories, zip archives or s3://bucket/prefix\
          \ addresses.\n        summary: The counts and verdicts, as JSON.\n     \
          \   metrics: The headline counts.\n        report: The evaluation report.\n\
          \        labels: A label file's address, or empty for class directories\
          \ and each source's labels.csv.\n        model: champion, challenger or\
          \ a version's number.\n        site: The site whose answers to count, or\
          \ empty for the base model's.\n        mapping: What unknown names in the\
          \ labels mean, as YAML.\n        rater: Whose labels to use, or empty for\
          \ the consensus.\n        corrections: The address of a label file that\
          \ overlays those labels, or empty.\n    \"\"\"\n    from pathlib import\
          \ Path\n\n    from otoflow.evaluation.external import evaluate_sources\n\
          \    from otoflow.storage.store import open_store\n    from otoflow_components.task\
          \ import log_task\n\n    with log_task():\n        evaluation = evaluate_sources(\n\
          \            open_store(),\n            model,\n            sources,\n \
          \           label_file=labels or None,\n            corrections_file=corrections\
          \ or None,\n            mapping=mapping,\n            rater=rater,\n   \
          \         site=site or None,\n            report=Path(report.path),\n  \
          \      )\n        # The names of rejected files may be patient ids, and\
          \ `forget` cannot reach this artifact.\n        Path(summary.path).write_text(evaluation.model_dump_json(exclude={\"\
          rejected\", \"report\"}), \"utf-8\")\n        for name in (\"images\", \"\
          needs_review\", \"abnormal_images\", \"abnormal_reported_normal\", \"trained_on\"\
          ):\n            metrics.log_metric(name, getattr(evaluation, name))\n\n"
        image: otoflow/components:0.3.0
        resources:
          cpuLimit: 8.0
          cpuRequest: 0.25
          memoryRequest: 2.147483648
          resourceCpuLimit: '8'
          resourceCpuRequest: 250m
          resourceMemoryRequest: 2Gi
pipelineInfo:
  description: Score a version on labelled images. A challenger's result is stored
    as evidence for the gate.
  name: otoflow-evaluate
root:
  dag:
    tasks:
      evaluate-version:
        cachingOptions: {}
        componentRef:
          name: comp-evaluate-version
        inputs:
          parameters:
            corrections:
              componentInputParameter: corrections
            labels:
              componentInputParameter: labels
            mapping:
              componentInputParameter: mapping
            model:
              componentInputParameter: model
            rater:
              componentInputParameter: rater
            site:
              componentInputParameter: site
            sources:
              componentInputParameter: sources
        retryPolicy:
          backoffDuration: 30s
          backoffFactor: 2.0
          backoffMaxDuration: 31449600s
          maxRetryCount: 2
        taskInfo:
          name: evaluate-version
  inputDefinitions:
    parameters:
      corrections:
        defaultValue: ''
        description: The address of a label file that overlays those labels, or empty.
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
      model:
        defaultValue: champion
        description: champion, challenger or a version's number.
        isOptional: true
        parameterType: STRING
      rater:
        defaultValue: ''
        description: Whose labels to use. Leave it empty for the consensus.
        isOptional: true
        parameterType: STRING
      site:
        defaultValue: ''
        description: The site whose answers to count, with its adaptation. Leave it
          empty for the base model's.
        isOptional: true
        parameterType: STRING
      sources:
        description: Where the images are, such as ["s3://images/clinic"].
        parameterType: LIST
schemaVersion: 2.1.0
sdkVersion: kfp-2.18.2
---
platforms:
  kubernetes:
    deploymentSpec:
      executors:
        exec-evaluate-version:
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
