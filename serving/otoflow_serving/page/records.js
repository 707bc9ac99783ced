// Downloads a card's answer, with its stored verdict, as a FHIR or DICOM report.
import { createExamForm, sendRequest } from "./client.js";
import { createElement, showMessage } from "./dom.js";

const EXTENSIONS = { fhir: "json", dicom: "dcm" };
const BLOB_LIFETIME_MILLISECONDS = 60_000;

export function bindDownloads(card, model, answer, files) {
  async function downloadRecord(format) {
    if (card.matches(".unsaved")) throw new Error("save the verdict first");
    const form = createExamForm(files);
    const patient = card.querySelector(".reference input").value.trim();
    const { id, laterality } = answer;
    const query = new URLSearchParams({ format, id, exam: true, ...(laterality && { laterality }), ...(patient && { patient }) });
    const response = await sendRequest(`v1/models/${model.name}:record?${query}`, { body: form });
    const href = URL.createObjectURL(await response.blob());
    createElement("a", { href, download: `otoflow-${id.slice(-12)}.${EXTENSIONS[format]}` }).click();
    setTimeout(() => URL.revokeObjectURL(href), BLOB_LIFETIME_MILLISECONDS);
  }

  const errorNotice = card.querySelector(".download-error");
  for (const button of card.querySelectorAll(".download")) {
    button.hidden = false;
    button.onclick = () => {
      showMessage(errorNotice, "");
      downloadRecord(button.value).catch((error) => showMessage(errorNotice, `no report: ${error.message}`));
    };
  }
}
