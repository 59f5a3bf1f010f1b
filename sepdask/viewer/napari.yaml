name: sepdask
display_name: sepdask
contributions:
  commands:
    - id: sepdask.read
      title: Open an image, a result or a graph
      python_name: sepdask.viewer.reader:get_reader
    - id: sepdask.paint
      title: Paint and segment
      python_name: sepdask.viewer.widget:PaintWidget
  readers:
    - command: sepdask.read
      accepts_directories: true
      filename_patterns:
        ["*.zarr", "*.zarr*", "*.ozx", "*.zip", "*.tif", "*.tiff", "*.btf", "*.tf2", "*.tf8", "*.lsm",
         "*.svs", "*.ndpi", "*.ome", "*.h5", "*.hdf5", "*.hdf", "*.ims", "*.xml", "*.n5", "*.nd2",
         "*.czi", "*.lif", "*.mrc", "*.mrcs", "*.rec", "*.map", "*.nii", "*.nii.gz", "*.nrrd", "*.nhdr",
         "*.npy", "*.png", "*.gif", "*.jpg", "*.jpeg", "*.swc", "*.eswc", "*.graphml"]
  widgets:
    - command: sepdask.paint
      display_name: Paint and segment
