# PIPELINE DEFINITION
# Name: study-report
# Description: Write a finished study's report, and log it to MLflow.
# Inputs:
#    plan: str
# Outputs:
#    Output: str
#    report: system.HTML
#    results: system.Artifact
components:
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
pipelineInfo:
  name: study-report
root:
  dag:
    outputs:
      artifacts:
        report:
          artifactSelectors:
          - outputArtifactKey: report
            producerSubtask: study-report
        results:
          artifactSelectors:
          - outputArtifactKey: results
            producerSubtask: study-report
      parameters:
        Output:
          valueFromParameter:
            outputParameterKey: Output
            producerSubtask: study-report
    tasks:
      study-report:
        cachingOptions:
          enableCache: true
        componentRef:
          name: comp-study-report
        inputs:
          parameters:
            plan:
              componentInputParameter: plan
        taskInfo:
          name: study-report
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
schemaVersion: 2.1.0
sdkVersion: kfp-2.18.2
