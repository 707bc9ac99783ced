// Renders one answer in its card. `model` is the description of the version that gave the answer.
import { cloneTemplate, createElement, showMessage } from "./dom.js";

const getLabel = (model, id) => model.labels.find((label) => label.id === id);

export const joinNames = (model, ids, separator = ", ") => ids.map((id) => getLabel(model, id).name).join(separator);

function formatPercent(score) {
  if (score > 0.99) return ">99%";
  return score < 0.01 ? "<1%" : `${Math.round(100 * score)}%`;
}

export const haveSameLabels = (first, second) =>
  first.length === second.length && first.every((id) => second.includes(id));

/** Lead with the clinician's stored `verdict` (label ids), or with the model's answer if it is null. */
export function showHeadline(card, model, answer, verdict) {
  const modelText = answer.needs_review ? "Needs review" : joinNames(model, answer.labels, " · ");
  const heading = card.querySelector(".verdict");
  heading.textContent = verdict ? joinNames(model, verdict, " · ") || "None of the listed findings" : modelText;
  if ((verdict ?? answer.labels).some((id) => getLabel(model, id).serious)) {
    heading.append(" ", createElement("span", { className: "pill serious", textContent: "Serious" }));
  }
  const author = verdict ? "Clinician's verdict" : "Model's answer, not confirmed by a clinician";
  Object.assign(card.querySelector(".author"), { textContent: author, hidden: false });
  Object.assign(card.querySelector(".model-verdict"), { textContent: `Model's answer: ${modelText}`, hidden: !verdict });
  card.classList.toggle("confirmed", Boolean(verdict));
}

function listLimits(model, answer, files) {
  const seriousIds = answer.not_assessed.filter((id) => getLabel(model, id).serious);
  const unfitIds = model.labels.filter((label) => label.unfit).map((label) => label.id);
  return [
    seriousIds.length && `Serious findings that the model does not assess: ${joinNames(model, seriousIds)}`,
    unfitIds.length && `The model is unfit at this site for: ${joinNames(model, unfitIds)}`,
    model.synthetic && "The model knows only generated images",
    !answer.site_validated && "The model's accuracy at this site is unknown",
    answer.site_drifted && "This site's images had drifted, so the answer may be less reliable",
    ...(answer.exam?.unreadable ?? []).map(({ file, error }) => `Not used: ${files[file].name}: ${error}`),
  ].filter(Boolean);
}

function describeFrames(exam, files) {
  const names = exam.frames.map(({ file, frame, seconds }) => {
    if (exam.frame_count === files.length) return `file ${file + 1}`;
    const position = seconds === null ? `frame ${frame + 1}` : `${seconds.toFixed(2)} s`;
    return files.length > 1 ? `file ${file + 1} at ${position}` : position;
  });
  const summary = `${names.length} of ${exam.frame_count} used`;
  return names.length ? `${summary}, best first: ${names.join(", ")}` : summary;
}

function createLabelRow(model, answer, id) {
  const row = cloneTemplate("score");
  const label = getLabel(model, id);
  row.querySelector("input").value = id;
  row.querySelector(".name").textContent = label.unfit ? `${label.name} (unfit)` : label.name;
  row.classList.toggle("found", answer.labels.includes(id));
  row.classList.toggle("serious", label.serious);
  if (Object.hasOwn(answer.scores, id)) {
    row.querySelector(".value").textContent = formatPercent(answer.scores[id]);
    row.querySelector(".fill").style.width = `${100 * answer.scores[id]}%`;
    row.querySelector(".threshold").style.left = `${100 * answer.thresholds[id]}%`;
    row.querySelector(".threshold").hidden = model.exclusive;
  } else {
    row.querySelector(".bar").hidden = true;
  }
  return row;
}

function showPicture(card, model, answer) {
  const [heat, maps, caption] = [".heat", ".maps", "figcaption"].map((selector) => card.querySelector(selector));
  card.querySelector(".picture").src = `data:image/jpeg;base64,${answer.picture}`;
  const choices = [...answer.labels, null].map((id) => {
    const name = id ? getLabel(model, id).name : "Picture only";
    const button = createElement("button", { type: "button", textContent: name });
    button.onclick = () => {
      for (const choice of choices) choice.setAttribute("aria-pressed", choice === button);
      heat.hidden = caption.hidden = !id;
      if (!id) return;
      heat.src = `data:image/png;base64,${answer.heat_maps[id]}`;
      heat.alt = `Heat map for ${name}`;
      card.querySelector(".legend").textContent = `Model's evidence for ${name}`;
    };
    return button;
  });
  maps.append(...choices);
  maps.hidden = !answer.labels.length;
  choices[0].click();
}

/** Show the answer's side. If it has none, the clinician can select one, which is set in `answer`. */
function bindSide(card, answer) {
  const select = card.querySelector(".side select");
  select.value = answer.laterality ?? "";
  select.hidden = Boolean(answer.laterality);
  select.onchange = () => {
    answer.laterality = select.value || null;
    card.querySelector(".side-name").textContent = select.selectedOptions[0].text;
  };
  select.onchange();
}

export function showAnswer(card, model, answer, files) {
  const findElement = (selector) => card.querySelector(selector);
  showPicture(card, model, answer);
  showHeadline(card, model, answer, null);
  bindSide(card, answer);
  card.classList.add("answered");
  card.classList.toggle("review", answer.needs_review);
  showMessage(findElement(".reason"), answer.review_reason && `${answer.review_reason}. The scores below are not findings`);
  const limits = listLimits(model, answer, files);
  for (const limit of limits) showMessage(findElement(".limits").appendChild(createElement("li")), limit);
  findElement(".limits").hidden = !limits.length;

  const now = new Date();
  findElement("time").dateTime = now.toISOString();
  findElement("time").textContent = now.toLocaleString([], { dateStyle: "medium", timeStyle: "long" });
  findElement(".version").textContent = `Version ${answer.model_version}, site ${model.site}`;
  findElement(".frames").textContent = answer.exam ? describeFrames(answer.exam, files) : "";
  findElement(".answer-id").textContent = answer.id;

  const assessedIds = Object.keys(answer.scores).sort((a, b) => answer.scores[b] - answer.scores[a]);
  findElement(".scores").append(...assessedIds.map((id) => createLabelRow(model, answer, id)));
  findElement(".unassessed").append(...answer.not_assessed.map((id) => createLabelRow(model, answer, id)));
  const title = "Not assessed by the model, so not ruled out";
  findElement("summary").textContent = `${title}: ${answer.not_assessed.length} more`;
  findElement(".unassessed-names").textContent = `${title}: ${joinNames(model, answer.not_assessed)}.`;
  findElement("details").hidden = findElement(".unassessed-names").hidden = !answer.not_assessed.length;
  findElement("figure").hidden = findElement(".answer").hidden = false;
}
