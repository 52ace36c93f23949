files: data/low/sim_{sim}.npy
fields:
  low: {axes: cxyz, vectors: [[0, 1, 2]], pad: 2}  # what the network's convolutions use up
  high: {file: "data/high/sim_{sim}.npy", axes: cxyz, vectors: [[0, 1, 2]], resolution: 2}
crop: 12
periodic: xyz
symmetry: {flip: xyz, permute: xyz}
tiles: cover
epoch_size: 512
splits:
  val: {fraction: 0.25, by: sim}
