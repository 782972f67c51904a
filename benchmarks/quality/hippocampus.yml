# The config that ensembles.py trains on Task04 of the Medical Segmentation Decathlon.
Trainer:
  train_name: HIPPOCAMPUS
  manual_seed: 0
  epochs: 4
  steps_per_epoch: 250
  max_time: 280s
  autocast: true
  Model:
    classpath: monai.networks.nets:DynUNet
    DynUNet:
      spatial_dims: 3
      in_channels: 1
      out_channels: 3
      kernel_size: [3, 3, 3, 3]
      strides: [1, 2, 2, 2]
      upsample_kernel_size: [2, 2, 2]
      filters: [8, 24, 48, 96]
      norm_name: batch
      optimizer: {name: AdamW, lr: 6e-3}
  Dataset:
    dataset_filenames: [../data/hippocampus.zarr]
    groups_src:
      image:
        groups_dest:
          image:
            is_input: true
            transforms:
              Standardize: {}
      label:
        groups_dest:
          label: {is_input: false}
    Patch: {patch_size: [32, 48, 32], sampling: random}
    batch_size: 2
    validation: ../data/fold1.txt
