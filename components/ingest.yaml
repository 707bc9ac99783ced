# PIPELINE DEFINITION
# Name: ingest
# Description: Check images and labels, store them as a grouped and split data set, and audit it.
# Inputs:
#    corrections: str [Default: '']
#    dataset_id: str [Default: '']
#    labels: str
#    mapping: str [Default: '']
#    rater: str [Default: '']
#    sources: list
#    taxonomy: str
# Outputs:
#    audit: system.HTML
#    dataset: system.Dataset
#    summary: system.Artifact
components:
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
deploymentSpec:
  executors:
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
pipelineInfo:
  name: ingest
root:
  dag:
    outputs:
      artifacts:
        audit:
          artifactSelectors:
          - outputArtifactKey: audit
            producerSubtask: ingest
        dataset:
          artifactSelectors:
          - outputArtifactKey: dataset
            producerSubtask: ingest
        summary:
          artifactSelectors:
          - outputArtifactKey: summary
            producerSubtask: ingest
    tasks:
      ingest:
        cachingOptions:
          enableCache: true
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
        taskInfo:
          name: ingest
  inputDefinitions:
    parameters:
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
        description: A label file's address, or empty for class directories and each
          source's labels.csv.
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
schemaVersion: 2.1.0
sdkVersion: kfp-2.18.2
