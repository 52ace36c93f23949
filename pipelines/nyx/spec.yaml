# The data maker's velocities point along x, y and z in that order. Check yours before you turn them.
splits:
  train: {files: data/train.h5, epoch_size: 256}
  val: {files: data/val.h5}
fields:
  inp: {dataset: Nbody, axes: cxyz, vectors: [[1, 2, 3]]}
  tar: {dataset: Hydro, axes: cxyz, vectors: [[1, 2, 3]]}
crop: 32
periodic: xyz
symmetry: {flip: xyz, permute: xyz}
