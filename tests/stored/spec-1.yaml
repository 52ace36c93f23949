files: [rec*.h5]
splits:
  val: {fraction: 0.25}
fields:
  x:
    dataset: [cube, cube]
    axes: nxyz
    layout: xyc
    channels: [1, 0]
    vectors: [[0, 1]]
    normalize: [asinh, {standardize: {mean: 0, std: [2, 2.5]}}, {yeo_johnson: 0.5}]
    dtype: float16
labels:
  y:
    dataset: number
    keep: [1, 12]
    bin: {width: 2, origin: group_min}
    dropout: 0.1
region: {x: [0, 4], z: 1}
crop: {x: 3, y: 3}
periodic: y
symmetry: {flip: xy, permute: xy, proper: true}
select: {random: 11}
epoch_size: 20
