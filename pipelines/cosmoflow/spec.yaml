splits:
  train: {files: data/train/*.h5}
  val: {files: data/val/*.h5}
fields:
  x:
    dataset: 3Dmap
    axes: nxyzc
    layout: xyzc
    normalize: [log1p, {standardize: {mean: 1.9, std: 0.8}}]
labels:
  y: {dataset: unitPar}
symmetry: {flip: xyz, permute: xyz}
