# The config that `pipeline demo` trains with. It is also a template for other datasets.
Trainer:
  train_name: DEMO
  manual_seed: 0
  epochs: 5
  steps_per_epoch: 120
  max_time: 45s
  Model:
    classpath: monai.networks.nets:UNet
    UNet:
      spatial_dims: 3
      in_channels: 1
      out_channels: 3
      channels: [8, 16, 32]
      strides: [2, 2]
      num_res_units: 1
      norm: batch
      optimizer: {name: AdamW, lr: 1e-2}
  Dataset:
    dataset_filenames: [./dataset.zarr]
    groups_src:
      CT:
        groups_dest:
          CT:
            is_input: true
            transforms:
              Clip: {min_value: -200, max_value: 400}
              Standardize: {}
      SEG:
        groups_dest:
          SEG: {is_input: false}
    Patch: {patch_size: [32, 32, 32], sampling: random, foreground: 0.5}
    batch_size: 4
    validation: "16:20"
