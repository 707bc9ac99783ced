"""An exam's answer as a document for the patient's record: DICOM SR or FHIR."""
