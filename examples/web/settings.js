// The first two are as in network.py.
export const SIDE = 128;
export const MOST_CLASSES = 10;
export const MOST_IMAGES = 1000;
export const LARGEST_FILE_MB = 50;
export const BATCH_SIZE = 8;
