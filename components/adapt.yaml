# PIPELINE DEFINITION
# Name: adapt
# Description: Store a site's labelled images as a data set, and fit the site's adaptation to a version.
# Inputs:
#    base_model: str
#    corrections: str [Default: '']
#    labels: str [Default: '']
#    mapping: str [Default: '']
#    rater: str [Default: '']
#    site: str
#    sources: list
# Outputs:
#    metrics: system.Metrics
#    model: system.Model
#    report: system.HTML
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
pipelineInfo:
  name: adapt
root:
  dag:
    outputs:
      artifacts:
        metrics:
          artifactSelectors:
          - outputArtifactKey: metrics
            producerSubtask: adapt
        model:
          artifactSelectors:
          - outputArtifactKey: model
            producerSubtask: adapt
        report:
          artifactSelectors:
          - outputArtifactKey: report
            producerSubtask: adapt
    tasks:
      adapt:
        cachingOptions:
          enableCache: true
        componentRef:
          name: comp-adapt
        inputs:
          parameters:
            base_model:
              componentInputParameter: base_model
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
        taskInfo:
          name: adapt
  inputDefinitions:
    parameters:
      base_model:
        description: 'The version to adapt: champion, challenger or a version''s number.'
        parameterType: STRING
      corrections:
        defaultValue: ''
        description: The address of a label file that overlays those labels, or empty.
        isOptional: true
        parameterType: STRING
      labels:
        defaultValue: ''
        description: A label file's address, or empty for class directories and each
          source's own labels.csv.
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
schemaVersion: 2.1.0
sdkVersion: kfp-2.18.2
