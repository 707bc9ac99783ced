// The connection to the server, the upload queue, and the life cycle of each exam's card.
import { showAnswer } from "./answer.js";
import { createExamForm, fetchJson, hasToken, setToken } from "./client.js";
import { announce, cloneTemplate, getElement, showMessage } from "./dom.js";
import { bindFeedback } from "./feedback.js";
import { bindDownloads } from "./records.js";

const MAX_CONCURRENT_UPLOADS = 3;

const uploadQueue = [];
let activeUploadCount = 0;
let servedModel;

async function loadModel() {
  const model = await fetchJson("model");
  servedModel = model;
  getElement("version").textContent = `Now serving version ${model.model_version}`;
  getElement("site").textContent = `Site ${model.site}${model.site_validated ? ", validated" : ""}`;
  getElement("synthetic").hidden = !model.synthetic;
  getElement("unvalidated").hidden = model.site_validated;
  getElement("site").hidden = getElement("version").hidden = getElement("upload").hidden = false;
  return model;
}

async function connectToServer() {
  const trouble = getElement("trouble");
  try {
    await loadModel();
    const hadFocus = document.activeElement.closest("#sign-in, #trouble");
    trouble.hidden = getElement("sign-in").hidden = true;
    if (hadFocus) getElement("files").focus();
  } catch (error) {
    trouble.hidden = error.status === 401 && !hasToken();
    showMessage(trouble.querySelector("p"), error.message);
  }
}

/** Return an exam's answer, and the description of the version that gave it. */
async function requestAnswer({ files, laterality, abortController }) {
  let model = servedModel;
  const query = new URLSearchParams({ count: true, exam: true, ...(laterality && { laterality }) });
  const options = { body: createExamForm(files), signal: abortController.signal };
  const [answer] = (await fetchJson(`v1/models/${model.name}:explain?${query}`, options)).explanations;
  if (answer.model_version !== model.model_version) model = await loadModel();
  if (answer.model_version !== model.model_version) throw new Error("the server changed its model version; retry");
  return [model, answer];
}

async function answerExam(exam) {
  const { card, files } = exam;
  const [heading, reason] = [card.querySelector(".verdict"), card.querySelector(".reason")];
  let summary;
  try {
    const [model, answer] = await requestAnswer(exam);
    showAnswer(card, model, answer, files);
    bindFeedback(card, model, answer);
    bindDownloads(card, model, answer, files);
    card.querySelector(".print").hidden = false;
    getElement("drifted").hidden = !answer.site_drifted;
    summary = [heading, ...card.querySelectorAll(".limits li")].map((element) => element.textContent).join(" ");
  } catch (error) {
    heading.textContent = "No answer";
    reason.classList.add("error");
    showMessage(reason, error.message);
    card.querySelector(".retry").hidden = false;
    summary = `No answer. ${reason.textContent}`;
  }
  card.removeAttribute("aria-busy");
  if (card.isConnected) exam.announcement = announce(`${card.ariaLabel}: ${summary}`);
}

async function processQueue() {
  if (activeUploadCount >= MAX_CONCURRENT_UPLOADS) return;
  activeUploadCount += 1;
  while (uploadQueue.length) await answerExam(uploadQueue.shift());
  activeUploadCount -= 1;
}

function enqueueExam(exam) {
  const { card } = exam;
  exam.announcement?.remove();
  card.setAttribute("aria-busy", true);
  card.querySelector(".verdict").textContent = "Reading…";
  card.querySelector(".reason").classList.remove("error");
  card.querySelector(".reason").hidden = card.querySelector(".retry").hidden = true;
  uploadQueue.push(exam);
  processQueue();
}

function removeExam({ card, abortController, announcement }) {
  if (card.matches(".unsaved") && !confirm("This exam's verdict is not saved. Remove it anyway?")) return;
  abortController.abort();
  (card.nextElementSibling ?? card.previousElementSibling ?? getElement("files")).focus();
  announcement?.remove();
  card.remove();
}

const clearPrintSelection = () => document.querySelector(".selected")?.classList.remove("selected");

function createExam(files, laterality) {
  const card = cloneTemplate("case");
  const exam = { card, files, laterality, abortController: new AbortController() };
  const names = files.map((file, index) => (files.length > 1 ? `${index + 1}. ${file.name}` : file.name));
  card.querySelector(".file").textContent = names.join("\n");
  card.ariaLabel = files.length > 1 ? `${files[0].name} and ${files.length - 1} more` : files[0].name;
  card.querySelector(".remove").onclick = () => removeExam(exam);
  card.querySelector(".retry").onclick = () => {
    card.focus();
    enqueueExam(exam);
  };
  card.querySelector(".print").onclick = () => {
    clearPrintSelection();
    card.classList.add("selected");
    print();
  };
  return exam;
}

function addFiles(files) {
  if (!files.length) return;
  const options = new FormData(getElement("upload"));
  getElement("upload").reset(); // The side and the grouping must not carry over to the next ear.
  const groups = options.has("exam") ? [files] : files.map((file) => [file]);
  const exams = groups.map((group) => createExam(group, options.get("laterality")));
  getElement("cases").prepend(...exams.map((exam) => exam.card));
  exams.forEach(enqueueExam);
}

getElement("files").onchange = ({ target }) => addFiles([...target.files]);
getElement("upload").onsubmit = (event) => event.preventDefault();
getElement("trouble").querySelector("button").onclick = connectToServer;
getElement("sign-in").onsubmit = (event) => {
  event.preventDefault();
  setToken(getElement("token").value.trim());
  getElement("drifted").hidden = true;
  connectToServer();
};
for (const name of ["dragover", "dragleave", "drop"]) {
  document.addEventListener(name, (event) => {
    event.preventDefault();
    getElement("drop").classList.toggle("over", name === "dragover");
    if (name === "drop" && servedModel) addFiles([...event.dataTransfer.files]);
  });
}
// Mobile browsers fire `afterprint` before they render the sheets, so the next input clears the selection.
for (const name of ["pointerdown", "keydown"]) document.addEventListener(name, clearPrintSelection);
addEventListener("beforeunload", (event) => {
  if (document.querySelector(".case.unsaved")) event.preventDefault();
});
connectToServer();
