files: data/{run}/snapshot_{step}.h5
join: {t: step}
fields:
  now: {dataset: density, axes: xyz, layout: cxyz, frames: 0, pad: 2}
  wind: {dataset: wind, axes: cxyz, vectors: [[0, 1, 2]]}
  later: {dataset: density, axes: xyz, layout: cxyz, frames: 1}
frame_steps: [1, 2, 4]
weights: {balance: frame_step}
crop: 16
periodic: xyz
symmetry: {flip: xyz, permute: xyz}
epoch_size: 1024
splits:
  val: {fraction: 0.25, by: run, epoch_size: 256}
