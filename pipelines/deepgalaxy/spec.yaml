files: data/galaxies.h5
match: s_(?P<size>[0-9.]+)_m_(?P<mass>[0-9.]+)/images_camera_(?P<camera>\d+)
splits:
  # Whole films are held out, so that neighbouring frames never stand on both sides.
  val: {fraction: 0.2, by: group}
fields:
  image: {dataset: "s_{size}_m_{mass}/images_camera_{camera}", axes: nxyc}
labels:
  time:
    dataset: "s_{size}_m_{mass}/t_myr_camera_{camera}"
    bin: {width: 5, origin: group_min}
  size: {capture: size, classes: [0.25, 0.5, 0.75, 1, 1.25, 1.5]}
  mass: {capture: mass, classes: [0.25, 0.5, 0.75, 1, 1.25, 1.5]}
  camera: {capture: camera}
