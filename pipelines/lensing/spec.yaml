files: data/shear_{sim}_{realisation}.fits
fields:
  shear:
    dataset: SHEAR
    axes: cyx
    spin2: [[0, 1]]  # so that the two components follow the map when it is turned
    normalize: [{scale: 80}]  # to units of the shape noise
labels:
  cosmology:
    attribute: [OMEGA_M, S_8]
    normalize: [{rescale: {src: [[0.15, 0.6], [0.45, 1.0]], dst: [-1, 1]}}]
periodic: xy
symmetry: {flip: xy, permute: xy}
splits:
  val: {fraction: [0, 0.2], by: sim}  # the first of five folds; train.py goes through them all
