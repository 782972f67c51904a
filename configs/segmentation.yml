# 3D segmentation of <case>/CT.mha with <case>/SEG.mha, after `pipeline prepare dataset`.
Trainer:
  train_name: SEG
  manual_seed: 0
  epochs: 10
  steps_per_epoch: 250
  Model:
    classpath: monai.networks.nets:UNet
    UNet:
      spatial_dims: 3
      in_channels: 1
      out_channels: auto # one for each label, plus the background
      channels: [16, 32, 64]
      strides: [2, 2]
      optimizer: {name: AdamW, lr: 1e-3}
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
    Patch: {patch_size: [64, 64, 64], sampling: random}
    batch_size: 2
    validation: 0.2
