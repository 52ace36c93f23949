files: data/Maps_Mgas_IllustrisTNG_LH_z=0.00.npy
fields:
  gas:
    axes: nxy
    layout: cxy
    normalize: [log10, {standardize: {mean: 10.4, std: 0.49}}]  # from `dali-cosmo stats`
labels:
  cosmology:
    file: data/params_LH_IllustrisTNG.txt
    repeat: 15  # maps of each simulation
    columns: [0, 1]  # Omega_m and sigma_8
    normalize: [{rescale: {src: [[0.1, 0.6], [0.5, 1.0]], dst: [-1, 1]}}]
periodic: xy
symmetry: {flip: xy, permute: xy}
splits:
  val: {fraction: 0.1, by: cosmology}  # so that no simulation has maps on both sides
