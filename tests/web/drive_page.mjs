// Uses the page at an address as a person would, with the images in a folder, and prints what it showed.
import { readdirSync, readFileSync } from "node:fs";
import { join } from "node:path";
import { chromium } from "playwright-core";

const [address, folder] = process.argv.slice(2);
const args = ["--enable-unsafe-webgpu", "--use-webgpu-adapter=swiftshader"];
const browser = await chromium.launch({ executablePath: process.env.ORT_OPS_CHROMIUM, args });
const page = await browser.newPage({ viewport: { width: 1200, height: 900 } });
const seen = { requests: [], errors: [] };
page.setDefaultTimeout(600_000);
page.context().on("request", (request) => seen.requests.push(`${request.method()} ${request.url()}`));
page.on("pageerror", (error) => seen.errors.push(error.message));
page.on("dialog", (dialog) => dialog.accept());

const files = (name) => readdirSync(join(folder, name)).map((file) => join(folder, name, file));
const texts = (selector) => page.locator(selector).allTextContents();
const idle = () => page.waitForSelector("#train:enabled");
const caption = () => page.textContent("#curve figcaption");

async function train(epochs) {
  await page.fill("#epochs", String(epochs));
  await page.click("#train");
  await idle();
  return [await caption(), ...(await texts("#problems li"))].join("\n");
}

async function guesses() {
  await page.setInputFiles("#use input", files("new"));
  await idle();
  return (await texts("#guesses strong")).reverse();
}

async function download(name) {
  const [file] = await Promise.all([page.waitForEvent("download"), page.click("#download")]);
  await file.saveAs(join(folder, name));
}

await page.goto(address);
await idle();
seen.backend = await page.textContent("#backend");
await train(1);
seen.withoutImages = await texts("#problems li");

const [first, second] = [0, 1].map((index) => page.locator(".class").nth(index));
await first.locator("input[type=text]").fill("<b>temple</b>");
await second.locator("input[type=text]").fill("flower");
await first.locator("input[type=file]").setInputFiles([...files("bad"), ...files("temple")]);
await idle();
seen.badFiles = await texts("#problems li");
const dataTransfer = await page.evaluateHandle(
  (contents) => {
    const transfer = new DataTransfer();
    for (const bytes of contents) transfer.items.add(new File([new Uint8Array(bytes)], "dropped"));
    return transfer;
  },
  files("flower").map((file) => [...readFileSync(file)]),
);
await second.dispatchEvent("drop", { dataTransfer });
await idle();

seen.trained = await train(5);
seen.guesses = await guesses();
await page.screenshot({ path: join(folder, "page.png") });
await download("head.onnx");

await page.fill("#epochs", "1000");
await page.click("#train");
await page.waitForSelector("#curve figcaption:text('at step 6')");
await page.click("#stop");
await idle();
seen.stopped = { status: await page.textContent("#status"), curve: await caption() };
await page.reload();
await idle();
seen.reloaded = { curve: await caption(), images: await page.locator(".images canvas").count() };
seen.reloaded.guesses = await guesses();

await page.selectOption("#mode", "all");
await idle();
seen.trainedAll = await train(3);
await download("all.onnx");
await page.click("#forget");
await idle();
seen.forgotten = await caption();
seen.problems = await texts("#problems li");
console.log(JSON.stringify(seen));
await browser.close();
