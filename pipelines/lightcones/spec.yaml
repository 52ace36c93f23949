files: data/LEN*.h5
fields:
  image:
    dataset: brightness_temp
    axes: nxyz
    layout: cyz
    normalize: [{rescale: {src: [0, 40], dst: [-1, 1]}}]
labels:
  params:
    dataset: params/values
    normalize: [{rescale: {src: [[4, 10], [6, 250]], dst: [0, 1]}}]
    dropout: 0.1
region: {x: 0, z: [0, 128]}
symmetry: {flip: y}
