# PIPELINE DEFINITION
# Name: otoflow-central
# Description: Ingest, augment, train, evaluate, and register the model in MLflow as challenger.
# Inputs:
#    accelerator_count: str [Default: '0']
#    accelerator_type: str [Default: 'nvidia.com/gpu']
#    corrections: str [Default: '']
#    dataset_id: str [Default: '']
#    labels: str [Default: '']
#    mapping: str [Default: '']
#    node_selector: dict [Default: {}]
#    rater: str [Default: '']
#    recipe: str [Default: 'default']
#    sources: list
#    taxonomy: str [Default: '']
#    tolerations: list [Default: [{'operator': 'Exists', 'key': 'nvidia.com/gpu'}]]
# Outputs:
#    Output: str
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
  comp-evaluate:
    executorLabel: exec-evaluate
    inputDefinitions:
      artifacts:
        dataset:
          artifactType:
            schemaTitle: system.Dataset
            schemaVersion: 0.0.1
          description: The data set's manifest.
        trained:
          artifactType:
            schemaTitle: system.Model
            schemaVersion: 0.0.1
          description: The trained model.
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
  comp-ingest:
    executorLabel: exec-ingest
    inputDefinitions:
      parameters:
        corrections:
          defaultValue: ''
          description: The address of a label file that overlays those labels, or
            empty.
          isOptional: true
          parameterType: STRING
        dataset_id:
          defaultValue: ''
          description: A stored data set's id, to use instead of sources, which must
            then be [].
          isOptional: true
          parameterType: STRING
        labels:
          description: A label file's address, or empty for class directories and
            each source's labels.csv.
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
        sources:
          description: Directories, zip archives or s3://bucket/prefix addresses.
          parameterType: LIST
        taxonomy:
          description: A taxonomy as YAML, or empty for the built-in one.
          parameterType: STRING
    outputDefinitions:
      artifacts:
        audit:
          artifactType:
            schemaTitle: system.HTML
            schemaVersion: 0.0.1
        dataset:
          artifactType:
            schemaTitle: system.Dataset
            schemaVersion: 0.0.1
        summary:
          artifactType:
            schemaTitle: system.Artifact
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
  comp-train:
    executorLabel: exec-train
    inputDefinitions:
      artifacts:
        dataset:
          artifactType:
            schemaTitle: system.Dataset
            schemaVersion: 0.0.1
          description: The data set's manifest.
        views:
          artifactType:
            schemaTitle: system.Dataset
            schemaVersion: 0.0.1
          description: The views to train on.
      parameters:
        accelerators:
          defaultValue: '0'
          description: How many GPUs to fine-tune on. A recipe that trains only a
            head uses none.
          isOptional: true
          parameterType: STRING
        recipe:
          description: A preset's name, or a recipe as YAML.
          parameterType: STRING
    outputDefinitions:
      artifacts:
        model:
          artifactType:
            schemaTitle: system.Model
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
        resources:
          cpuLimit: 8.0
          cpuRequest: 0.25
          memoryRequest: 2.147483648
          resourceCpuLimit: '8'
          resourceCpuRequest: 250m
          resourceMemoryRequest: 2Gi
    exec-evaluate:
      container:
        args:
        - --executor_input
        - '{{$}}'
        - --function_to_execute
        - evaluate
        command:
        - sh
        - -ec
        - 'program_path=$(mktemp -d)


          printf "%s" "$0" > "$program_path/ephemeral_component.py"

          _KFP_RUNTIME=true python3 -m kfp.dsl.executor_main                         --component_module_path                         "$program_path/ephemeral_component.py"                         "$@"

          '
        - "\nimport kfp\nfrom kfp import dsl\nfrom kfp.dsl import *\nfrom typing import\
          \ *\n\ndef evaluate(\n    dataset: dsl.Input[dsl.Dataset],\n    trained:\
          \ dsl.Input[dsl.Model],\n    model: dsl.Output[dsl.Model],\n    metrics:\
          \ dsl.Output[dsl.Metrics],\n    report: dsl.Output[dsl.HTML],\n) -> None:\n\
          \    \"\"\"Score the test split, beside the champion.\n\n    Args:\n   \
          \     dataset: The data set's manifest.\n        trained: The trained model.\n\
          \        model: The finished model, with its evidence and card.\n      \
          \  metrics: The headline figures.\n        report: The evaluation report.\n\
          \    \"\"\"\n    from pathlib import Path\n\n    from otoflow.data.dataset\
          \ import DataSet\n    from otoflow.evaluation.champion import find_baseline_model\n\
          \    from otoflow.evaluation.evaluate import evaluate_trained_model\n  \
          \  from otoflow.model.directory import ModelDirectory\n    from otoflow.networks.devices\
          \ import use_gpus\n    from otoflow.storage.store import open_store\n  \
          \  from otoflow_components.task import log_task, publish_results\n\n   \
          \ with log_task(), use_gpus(0):\n        store, loaded_dataset = open_store(),\
          \ DataSet.from_file(Path(dataset.path))\n        baseline_model = find_baseline_model(store,\
          \ loaded_dataset.synthetic)\n        evaluated_model = evaluate_trained_model(\n\
          \            store, loaded_dataset, ModelDirectory.open(Path(trained.path)),\
          \ Path(model.path), baseline_model\n        )\n        publish_results(evaluated_model,\
          \ metrics, report)\n\n"
        image: otoflow/components:0.3.0
        resources:
          cpuLimit: 8.0
          cpuRequest: 0.25
          memoryRequest: 2.147483648
          resourceCpuLimit: '8'
          resourceCpuRequest: 250m
          resourceMemoryRequest: 2Gi
    exec-ingest:
      container:
        args:
        - --executor_input
        - '{{$}}'
        - --function_to_execute
        - ingest
        command:
        - sh
        - -ec
        - 'program_path=$(mktemp -d)


          printf "%s" "$0" > "$program_path/ephemeral_component.py"

          _KFP_RUNTIME=true python3 -m kfp.dsl.executor_main                         --component_module_path                         "$program_path/ephemeral_component.py"                         "$@"

          '
        - "\nimport kfp\nfrom kfp import dsl\nfrom kfp.dsl import *\nfrom typing import\
          \ *\n\ndef ingest(\n    sources: list[str],\n    labels: str,\n    taxonomy:\
          \ str,\n    dataset: dsl.Output[dsl.Dataset],\n    summary: dsl.Output[dsl.Artifact],\n\
          \    audit: dsl.Output[dsl.HTML],\n    mapping: str = \"\",\n    rater:\
          \ str = \"\",\n    corrections: str = \"\",\n    dataset_id: str = \"\"\
          ,\n) -> None:\n    \"\"\"Check images and labels, store them as a grouped\
          \ and split data set, and audit it.\n\n    Args:\n        sources: Directories,\
          \ zip archives or s3://bucket/prefix addresses.\n        labels: A label\
          \ file's address, or empty for class directories and each source's labels.csv.\n\
          \        taxonomy: A taxonomy as YAML, or empty for the built-in one.\n\
          \        dataset: The data set's manifest.\n        summary: Counts, and\
          \ the rejected files, as JSON.\n        audit: Duplicates, leaks, doubtful\
          \ labels, poor images and shortcuts, with thumbnails.\n        mapping:\
          \ What unknown names in the labels mean, as YAML.\n        rater: Whose\
          \ labels to use, or empty for the consensus.\n        corrections: The address\
          \ of a label file that overlays those labels, or empty.\n        dataset_id:\
          \ A stored data set's id, to use instead of sources, which must then be\
          \ [].\n    \"\"\"\n    import json\n    from dataclasses import replace\n\
          \    from pathlib import Path\n\n    from otoflow.config.taxonomy import\
          \ Taxonomy\n    from otoflow.errors import OtoflowError\n    from otoflow.ingestion.image_import\
          \ import redact_withdrawn_paths\n    from otoflow.ingestion.ingest import\
          \ ingest_sources\n    from otoflow.ingestion.stored_dataset import reopen_dataset\n\
          \    from otoflow.networks.devices import use_gpus\n    from otoflow.storage.store\
          \ import open_store\n    from otoflow_components.task import log_task\n\n\
          \    with log_task(), use_gpus(0):\n        store = open_store()\n     \
          \   if dataset_id:\n            if sources or labels or taxonomy or mapping\
          \ or rater or corrections:\n                raise OtoflowError(\"dataset_id\
          \ has its own images and labels; leave the other inputs empty\")\n     \
          \       stored = reopen_dataset(store, dataset_id)\n            Path(dataset.path).write_bytes(stored.to_json())\n\
          \            Path(summary.path).write_text(\"{}\")\n            Path(audit.path).write_text(f\"\
          <p>Data set {stored.id} was not ingested or audited again.</p>\")\n    \
          \        dataset.metadata.update(version=stored.id, images=len(stored.samples))\n\
          \            return\n        result = ingest_sources(\n            store,\n\
          \            sources,\n            Taxonomy.load(taxonomy),\n          \
          \  labels or None,\n            mapping,\n            rater,\n         \
          \   lambda report: print(report.format_text()),\n            corrections_file=corrections\
          \ or None,\n        )\n        Path(dataset.path).write_bytes(result.dataset.to_json())\n\
          \        redacted_result = replace(result, rejected=redact_withdrawn_paths(store,\
          \ result.rejected))\n        Path(summary.path).write_text(json.dumps(redacted_result.to_summary()))\n\
          \        Path(audit.path).write_bytes(store.read(result.audit_key))\n  \
          \      dataset.metadata.update(version=result.dataset.id, images=len(result.dataset.samples))\n\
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
    exec-train:
      container:
        args:
        - --executor_input
        - '{{$}}'
        - --function_to_execute
        - train
        command:
        - sh
        - -ec
        - 'program_path=$(mktemp -d)


          printf "%s" "$0" > "$program_path/ephemeral_component.py"

          _KFP_RUNTIME=true python3 -m kfp.dsl.executor_main                         --component_module_path                         "$program_path/ephemeral_component.py"                         "$@"

          '
        - "\nimport kfp\nfrom kfp import dsl\nfrom kfp.dsl import *\nfrom typing import\
          \ *\n\ndef train(\n    dataset: dsl.Input[dsl.Dataset],\n    views: dsl.Input[dsl.Dataset],\n\
          \    recipe: str,\n    model: dsl.Output[dsl.Model],\n    accelerators:\
          \ str = \"0\",\n) -> None:\n    \"\"\"Train a network on the views, resuming\
          \ from a checkpoint if there is one, and export its graph.\n\n    Args:\n\
          \        dataset: The data set's manifest.\n        views: The views to\
          \ train on.\n        recipe: A preset's name, or a recipe as YAML.\n   \
          \     model: The trained model, with its calibration and thresholds.\n \
          \       accelerators: How many GPUs to fine-tune on. A recipe that trains\
          \ only a head uses none.\n    \"\"\"\n    from pathlib import Path\n\n \
          \   from otoflow.config.recipe import Recipe\n    from otoflow.data.dataset\
          \ import DataSet\n    from otoflow.networks.devices import use_gpus\n  \
          \  from otoflow.storage.store import open_store\n    from otoflow.training.gpu_allocation\
          \ import count_training_gpus, parse_gpu_count\n    from otoflow.training.train\
          \ import train_model\n    from otoflow.training.views import ViewManifest\n\
          \    from otoflow_components.task import log_task\n\n    with log_task():\n\
          \        effective_recipe = Recipe.parse(recipe).replace(**dict(ViewManifest.from_file(Path(views.path))))\n\
          \        loaded_dataset = DataSet.from_file(Path(dataset.path))\n      \
          \  with use_gpus(count_training_gpus(effective_recipe, parse_gpu_count(accelerators)))\
          \ as devices:\n            train_model(open_store(), loaded_dataset, effective_recipe,\
          \ Path(model.path), devices)\n        model.framework = \"keras\"\n\n"
        image: otoflow/components:0.3.0
        resources:
          cpuLimit: 8.0
          cpuRequest: 0.25
          memoryRequest: 4.294967296
          resourceCpuLimit: '8'
          resourceCpuRequest: 250m
          resourceMemoryRequest: 4Gi
pipelineInfo:
  description: Ingest, augment, train, evaluate, and register the model in MLflow
    as challenger.
  name: otoflow-central
root:
  dag:
    outputs:
      parameters:
        Output:
          valueFromParameter:
            outputParameterKey: Output
            producerSubtask: register
    tasks:
      augment:
        cachingOptions: {}
        componentRef:
          name: comp-augment
        dependentTasks:
        - ingest
        inputs:
          artifacts:
            dataset:
              taskOutputArtifact:
                outputArtifactKey: dataset
                producerTask: ingest
          parameters:
            accelerators:
              componentInputParameter: accelerator_count
            recipe:
              componentInputParameter: recipe
        retryPolicy:
          backoffDuration: 30s
          backoffFactor: 2.0
          backoffMaxDuration: 31449600s
          maxRetryCount: 2
        taskInfo:
          name: augment
      evaluate:
        cachingOptions: {}
        componentRef:
          name: comp-evaluate
        dependentTasks:
        - ingest
        - train
        inputs:
          artifacts:
            dataset:
              taskOutputArtifact:
                outputArtifactKey: dataset
                producerTask: ingest
            trained:
              taskOutputArtifact:
                outputArtifactKey: model
                producerTask: train
        retryPolicy:
          backoffDuration: 30s
          backoffFactor: 2.0
          backoffMaxDuration: 31449600s
          maxRetryCount: 2
        taskInfo:
          name: evaluate
      ingest:
        cachingOptions: {}
        componentRef:
          name: comp-ingest
        inputs:
          parameters:
            corrections:
              componentInputParameter: corrections
            dataset_id:
              componentInputParameter: dataset_id
            labels:
              componentInputParameter: labels
            mapping:
              componentInputParameter: mapping
            rater:
              componentInputParameter: rater
            sources:
              componentInputParameter: sources
            taxonomy:
              componentInputParameter: taxonomy
        retryPolicy:
          backoffDuration: 30s
          backoffFactor: 2.0
          backoffMaxDuration: 31449600s
          maxRetryCount: 2
        taskInfo:
          name: ingest
      register:
        cachingOptions: {}
        componentRef:
          name: comp-register
        dependentTasks:
        - evaluate
        inputs:
          artifacts:
            model:
              taskOutputArtifact:
                outputArtifactKey: model
                producerTask: evaluate
        retryPolicy:
          backoffDuration: 30s
          backoffFactor: 2.0
          backoffMaxDuration: 31449600s
          maxRetryCount: 2
        taskInfo:
          name: register
      train:
        cachingOptions: {}
        componentRef:
          name: comp-train
        dependentTasks:
        - augment
        - ingest
        inputs:
          artifacts:
            dataset:
              taskOutputArtifact:
                outputArtifactKey: dataset
                producerTask: ingest
            views:
              taskOutputArtifact:
                outputArtifactKey: views
                producerTask: augment
          parameters:
            accelerators:
              componentInputParameter: accelerator_count
            recipe:
              componentInputParameter: recipe
        retryPolicy:
          backoffDuration: 30s
          backoffFactor: 2.0
          backoffMaxDuration: 31449600s
          maxRetryCount: 5
        taskInfo:
          name: train
  inputDefinitions:
    parameters:
      accelerator_count:
        defaultValue: '0'
        description: 'GPUs for fine-tuning, of which one extracts features. Only the
          pipeline

          otoflow-central-gpu reserves any, and only for a task that uses them.'
        isOptional: true
        parameterType: STRING
      accelerator_type:
        defaultValue: nvidia.com/gpu
        description: The GPUs' Kubernetes resource name.
        isOptional: true
        parameterType: STRING
      corrections:
        defaultValue: ''
        description: The address of a label file that overlays those labels, or empty.
        isOptional: true
        parameterType: STRING
      dataset_id:
        defaultValue: ''
        description: A stored data set's id, to use instead of sources, which must
          then be [].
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
      node_selector:
        defaultValue: {}
        description: 'Labels of the nodes that may train or use a GPU, such as {"pool":
          "gpu"}.'
        isOptional: true
        parameterType: STRUCT
      rater:
        defaultValue: ''
        description: Whose labels to train on. Leave it empty for the consensus.
        isOptional: true
        parameterType: STRING
      recipe:
        defaultValue: default
        description: A preset's name, such as default or method-a, or a recipe as
          YAML.
        isOptional: true
        parameterType: STRING
      sources:
        description: Where the images are, such as ["s3://images/clinic"].
        parameterType: LIST
      taxonomy:
        defaultValue: ''
        description: A taxonomy as YAML. Leave it empty for the built-in one.
        isOptional: true
        parameterType: STRING
      tolerations:
        defaultValue:
        - key: nvidia.com/gpu
          operator: Exists
        description: Taints that those tasks tolerate.
        isOptional: true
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
        exec-augment:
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
        exec-evaluate:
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
        exec-ingest:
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
        exec-train:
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
          nodeSelector:
            nodeSelectorJson:
              componentInputParameter: node_selector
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
          - tolerationJson:
              componentInputParameter: tolerations
