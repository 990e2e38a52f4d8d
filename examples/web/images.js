import { LARGEST_FILE_MB, SIDE } from "./settings.js";

/** The middle square of an image file, upright and on white, as RGBA pixels. */
export async function pixelsOf(file) {
  if (!file.size) throw new Error("it is empty, or a folder. Choose the images themselves");
  if (file.size > LARGEST_FILE_MB * 1e6) throw new Error(`it is larger than ${LARGEST_FILE_MB} MB. Scale it down`);
  const image = await createImageBitmap(file).catch(() => {
    throw new Error("it is damaged, or not an image that this browser reads. Save it as JPEG or PNG");
  });
  const canvas = new OffscreenCanvas(SIDE, SIDE).getContext("2d");
  const side = Math.min(image.width, image.height);
  Object.assign(canvas, { fillStyle: "white", imageSmoothingQuality: "high" });
  canvas.fillRect(0, 0, SIDE, SIDE);
  canvas.drawImage(image, (image.width - side) / 2, (image.height - side) / 2, side, side, 0, 0, SIDE, SIDE);
  image.close();
  return canvas.getImageData(0, 0, SIDE, SIDE).data;
}

export function thumbnail(pixels) {
  const canvas = Object.assign(document.createElement("canvas"), { width: SIDE, height: SIDE });
  canvas.getContext("2d").putImageData(new ImageData(pixels, SIDE), 0, 0);
  return canvas;
}

/** Has the element take files that are dropped on it, or chosen with its file input. */
export function acceptFiles(element, take) {
  const input = element.querySelector("input[type=file]");
  input.onchange = () => {
    take([...input.files]);
    input.value = "";
  };
  element.ondragover = () => element.classList.add("over");
  element.ondragleave = () => element.classList.remove("over");
  element.ondrop = (event) => {
    element.classList.remove("over");
    take([...event.dataTransfer.files]);
  };
}
