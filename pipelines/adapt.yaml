# PIPELINE DEFINITION
# Name: otoflow-adapt
# Description: Adapt a version to one site, and register the result in MLflow as challenger.
# Inputs:
#    corrections: str [Default: '']
#    labels: str [Default: '']
#    mapping: str [Default: '']
#    model: str [Default: 'champion']
#    rater: str [Default: '']
#    site: str
#    sources: list
# Outputs:
#    Output: str
components:
  comp-adapt:
    executorLabel: exec-adapt
    inputDefinitions:
      parameters:
        base_model:
          description: 'The version to adapt: champion, challenger or a version''s
            number.'
          parameterType: STRING
        corrections:
          defaultValue: ''
          description: The address of a label file that overlays those labels, or
            empty.
          isOptional: true
          parameterType: STRING
        labels:
          defaultValue: ''
          description: A label file's address, or empty for class directories and
            each source's own labels.csv.
          isOptional: true
          parameterType: STRING
        mapping:
          defaultValue: ''
          description: What unknown names in the labels mean, as YAML.
          isOptional: true
          parameterType: STRING
        rater:
          defaultValue: ''
          description: Whose labels to use, or empty for the consensus.
          isOptional: true
          parameterType: STRING
        site:
          description: The site's name, as in its token.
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
        model:
          artifactType:
            schemaTitle: system.Model
            schemaVersion: 0.0.1
        report:
          artifactType:
            schemaTitle: system.HTML
            schemaVersion: 0.0.1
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
    exec-adapt:
      container:
        args:
        - --executor_input
        - '{{$}}'
        - --function_to_execute
        - adapt
        command:
        - sh
        - -ec
        - 'program_path=$(mktemp -d)


          printf "%s" "$0" > "$program_path/ephemeral_component.py"

          _KFP_RUNTIME=true python3 -m kfp.dsl.executor_main                         --component_module_path                         "$program_path/ephemeral_component.py"                         "$@"

          '
        - "\nimport kfp\nfrom kfp import dsl\nfrom kfp.dsl import *\nfrom typing import\
          \ *\n\ndef adapt(\n    sources: list[str],\n    site: str,\n    base_model:\
          \ str,\n    model: dsl.Output[dsl.Model],\n    metrics: dsl.Output[dsl.Metrics],\n\
          \    report: dsl.Output[dsl.HTML],\n    labels: str = \"\",\n    mapping:\
          \ str = \"\",\n    rater: str = \"\",\n    corrections: str = \"\",\n) ->\
          \ None:\n    \"\"\"Store a site's labelled images as a data set, and fit\
          \ the site's adaptation to a version.\n\n    Args:\n        sources: Directories,\
          \ zip archives or s3://bucket/prefix addresses.\n        site: The site's\
          \ name, as in its token.\n        base_model: The version to adapt: champion,\
          \ challenger or a version's number.\n        model: The adapted model.\n\
          \        metrics: The cross-validated figures at the site.\n        report:\
          \ The evidence before and after adapting.\n        labels: A label file's\
          \ address, or empty for class directories and each source's own labels.csv.\n\
          \        mapping: What unknown names in the labels mean, as YAML.\n    \
          \    rater: Whose labels to use, or empty for the consensus.\n        corrections:\
          \ The address of a label file that overlays those labels, or empty.\n  \
          \  \"\"\"\n    from pathlib import Path\n\n    from otoflow.model.adaptation\
          \ import ADAPTATION_REPORT_FILE\n    from otoflow.operations.adaptation_run\
          \ import AdaptationRequest, adapt_model\n    from otoflow.registry.lookup\
          \ import open_model\n    from otoflow_components.task import log_task\n\n\
          \    with log_task():\n        request = AdaptationRequest(\n          \
          \  site, sources, labels or None, mapping, rater, corrections_file=corrections\
          \ or None\n        )\n        outcome = adapt_model(open_model(base_model),\
          \ request, Path(model.path))\n        for name, estimate in outcome.adaptation.evidence.overall.metrics.items():\n\
          \            metrics.log_metric(name, round(estimate.value, 4))\n      \
          \  Path(report.path).write_bytes(outcome.model.read(ADAPTATION_REPORT_FILE))\n\
          \n"
        image: otoflow/components:0.3.0
        resources:
          cpuLimit: 8.0
          cpuRequest: 0.25
          memoryRequest: 2.147483648
          resourceCpuLimit: '8'
          resourceCpuRequest: 250m
          resourceMemoryRequest: 2Gi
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
        resources:
          cpuLimit: 8.0
          cpuRequest: 0.25
          memoryRequest: 2.147483648
          resourceCpuLimit: '8'
          resourceCpuRequest: 250m
          resourceMemoryRequest: 2Gi
pipelineInfo:
  description: Adapt a version to one site, and register the result in MLflow as challenger.
  name: otoflow-adapt
root:
  dag:
    outputs:
      parameters:
        Output:
          valueFromParameter:
            outputParameterKey: Output
            producerSubtask: register
    tasks:
      adapt:
        cachingOptions: {}
        componentRef:
          name: comp-adapt
        inputs:
          parameters:
            base_model:
              componentInputParameter: model
            corrections:
              componentInputParameter: corrections
            labels:
              componentInputParameter: labels
            mapping:
              componentInputParameter: mapping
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
          name: adapt
      register:
        cachingOptions: {}
        componentRef:
          name: comp-register
        dependentTasks:
        - adapt
        inputs:
          artifacts:
            model:
              taskOutputArtifact:
                outputArtifactKey: model
                producerTask: adapt
        retryPolicy:
          backoffDuration: 30s
          backoffFactor: 2.0
          backoffMaxDuration: 31449600s
          maxRetryCount: 2
        taskInfo:
          name: register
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
        description: 'The version to adapt: champion, challenger or a version''s number.'
        isOptional: true
        parameterType: STRING
      rater:
        defaultValue: ''
        description: Whose labels to use. Leave it empty for the consensus.
        isOptional: true
        parameterType: STRING
      site:
        description: The site's name, as in its token.
        parameterType: STRING
      sources:
        description: Where the site's labelled images are, such as ["s3://images/east"].
        parameterType: LIST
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
        exec-adapt:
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
        exec-register:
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
