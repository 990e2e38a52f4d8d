import { get, set } from "idb-keyval";
import { drawCurve } from "./curve.js";
import { acceptFiles, pixelsOf, thumbnail } from "./images.js";
import { MOST_CLASSES, MOST_IMAGES } from "./settings.js";

const byId = (id) => document.getElementById(id);
const fromTemplate = (id) => byId(id).content.firstElementChild.cloneNode(true);
const newClass = (number) => ({ name: `Class ${number}`, images: [] });
const worker = new Worker(`worker.js${location.search}`, { type: "module" });

let project = { mode: "head", classes: [newClass(1), newClass(2)] };
let losses = [];
/** What the page is doing; nothing else can start meanwhile. */
let activity = "";

function ask(name, given = {}) {
  const { port1, port2 } = new MessageChannel();
  worker.postMessage({ name, mode: project.mode, ...given }, [port2]);
  return new Promise((resolve, reject) => {
    port1.onmessage = ({ data }) => (data.failure ? reject(new Error(data.failure)) : resolve(data.result));
  });
}

function complain(text) {
  byId("problems").append(Object.assign(document.createElement("li"), { textContent: text }));
}

function showActivity(done = "") {
  byId("status").textContent = activity || done;
  for (const part of document.querySelectorAll("fieldset")) part.disabled = Boolean(activity);
  byId("use").disabled ||= !losses.length;
  byId("add").disabled = project.classes.length >= MOST_CLASSES;
  byId("stop").disabled = activity !== "Training…";
}

/** The task may return what to say when it is over. */
async function act(doing, task) {
  if (activity) return complain("The page is busy. Wait, or stop the training first.");
  byId("problems").replaceChildren();
  activity = doing;
  showActivity();
  const done = await task().catch((error) => complain(error.message));
  activity = "";
  showActivity(done || "Ready");
}

async function keep() {
  showClasses();
  await set("project", project).catch(() =>
    complain("The browser cannot keep the images, so a reload will lose them."),
  );
}

/** Yields the pixels of each file that has any. */
async function* readable(files) {
  for (const file of files) {
    const pixels = await pixelsOf(file).catch((error) => complain(`“${file.name}” was left out: ${error.message}.`));
    if (pixels) yield pixels;
  }
}

async function addImages(owner, files) {
  const held = project.classes.reduce((count, { images }) => count + images.length, 0);
  if (held + files.length > MOST_IMAGES) throw new Error(`The page holds ${MOST_IMAGES} images. Choose fewer.`);
  for await (const pixels of readable(files)) owner.images.push(pixels);
  await keep();
}

function classCard(owner) {
  const card = fromTemplate("class");
  const [name, remove] = [card.querySelector("input[type=text]"), card.querySelector(".remove")];
  name.value = owner.name;
  name.oninput = () => {
    owner.name = name.value.trim();
    set("project", project).catch((error) => complain(error.message));
  };
  remove.disabled = project.classes.length <= 2;
  remove.onclick = () => {
    if (losses.length && !confirm("Removing a class also forgets the training so far. Go on?")) return;
    project.classes.splice(project.classes.indexOf(owner), 1);
    act("Removing…", () => keep().then(forget));
  };
  for (const pixels of owner.images) {
    const button = Object.assign(document.createElement("button"), { title: "Remove this image" });
    button.append(thumbnail(pixels));
    button.onclick = () => {
      owner.images.splice(owner.images.indexOf(pixels), 1);
      keep();
    };
    card.querySelector(".images").append(button);
  }
  acceptFiles(card, (files) => act("Reading…", () => addImages(owner, files)));
  return card;
}

function showClasses() {
  byId("classes").replaceChildren(...project.classes.map(classCard));
}

function labels() {
  const names = project.classes.map(({ name }) => name);
  if (names.includes("") || new Set(names).size < names.length) throw new Error("Give each class a name of its own.");
  return names;
}

async function open() {
  const opened = await ask("open");
  losses = opened.losses;
  drawCurve(byId("curve"), losses);
  byId("backend").textContent = opened.backend === "webgpu" ? "WebGPU" : "WebAssembly";
  byId("guesses").replaceChildren();
}

async function forget() {
  await ask("forget");
  await open();
}

async function train() {
  labels();
  const [bare, epochs] = [project.classes.find(({ images }) => !images.length), byId("epochs").valueAsNumber];
  if (bare) throw new Error(`“${bare.name}” has no images. Add some, or remove the class.`);
  if (!byId("epochs").checkValidity()) throw new Error("Epochs must be a whole number from 1 to 1000.");
  const isWhole = await ask("train", { classes: project.classes, epochs });
  return isWhole ? "Trained" : "Stopped. Train goes on from here.";
}

async function guess(files) {
  const names = labels();
  for await (const pixels of readable(files)) {
    const shares = await ask("predict", { pixels, count: names.length });
    const [figure, best] = [fromTemplate("guess"), shares.indexOf(Math.max(...shares))];
    figure.prepend(thumbnail(pixels));
    figure.querySelector("strong").textContent = names[best];
    figure.querySelector("span").textContent = `${Math.round(100 * shares[best])}%`;
    byId("guesses").prepend(figure);
  }
}

async function download() {
  const href = URL.createObjectURL(await ask("export", { labels: labels() }));
  Object.assign(document.createElement("a"), { href, download: "classifier.onnx" }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

worker.onmessage = ({ data }) => {
  losses.push(data.loss);
  drawCurve(byId("curve"), losses);
};
worker.onerror = () => complain("The training worker failed. Reload the page, or try a newer browser.");
// A file that misses its place would otherwise replace the page.
for (const name of ["dragover", "drop"]) addEventListener(name, (event) => event.preventDefault());
acceptFiles(byId("use"), (files) => losses.length && act("Looking…", () => guess(files)));
byId("train").onclick = () => act("Training…", train);
byId("stop").onclick = () => worker.postMessage({ name: "stop" });
byId("forget").onclick = () => confirm("Forget the training so far? The images stay.") && act("Loading…", forget);
byId("download").onclick = () => act("Exporting…", download);
byId("add").onclick = () => {
  project.classes.push(newClass(project.classes.length + 1));
  act("Adding…", keep);
};
byId("mode").onchange = () => {
  project.mode = byId("mode").value;
  act("Loading the model…", () => keep().then(open));
};

act("Loading the model…", async () => {
  project = (await get("project")) ?? project;
  byId("mode").value = project.mode;
  showClasses();
  await open();
});
