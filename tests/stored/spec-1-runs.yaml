files: [runs.h5]
splits:
  val: {fraction: 0.25}
fields:
  now: {frames: 0, dataset: v, axes: ntx}
  next: {frames: 1, dataset: v, axes: ntx, unpack: true}
labels:
  p: {file: params.txt, columns: 0, repeat: 3}
crop: 3
