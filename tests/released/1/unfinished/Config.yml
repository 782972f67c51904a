# Segment SEG from CT, with 2 of the store's 2 cases.
# The median case is 6x7x8 voxels (z, y, x) of 0.5x1x2 mm (x, y, z).
# On 2 CPU cores: about 81 steps, with 990,000 weights in 24.8 MiB.
# Note: so few steps only try the config out. Give it more --time.
Trainer:
  train_name: SEG
  manual_seed: 0
  max_time: null
  epochs: 2
  steps_per_epoch: 10
  it_validation: 10 # to take under 2% of the time
  ema_decay: 0.93
  autocast: false
  Model:
    classpath: 'monai.networks.nets:DynUNet'
    DynUNet:
      spatial_dims: auto
      in_channels: auto
      out_channels: auto
      filters: [8, 8, 8]
      kernel_size: [[1, 1, 3], [1, 3, 3], [1, 3, 3]]
      strides: [1, [1, 1, 2], [1, 2, 1]]
      upsample_kernel_size: [[1, 1, 2], [1, 2, 1]]
      norm_name: [instance, {affine: true}]
      optimizer: {name: Muon, lr: 0.01, weight_decay: 0.6} # the rate falls linearly to 0
      warmup_steps: 1
      outputs_criterions:
        output: {targets_criterions: {SEG: {criterions_loader: DiceCE}}}
  Dataset:
    dataset_filenames: [../dataset.zarr]
    validation: 0.2 # the share of cases held out, or a file of their names
    groups_src:
      CT:
        groups_dest:
          CT:
            is_input: true
            transforms:
              # CT, by its name: one scale for all cases, around the labelled voxels
              Clip: {min_value: 'percentile:0.5', max_value: 'percentile:99.5', margin: 0.5, scope: dataset, mask: SEG}
              Standardize: {scope: dataset, mask: SEG}
              Canonical: {orientation: LPS} # the store's commonest
              Resample: {spacing: median} # of the training cases
      SEG:
        groups_dest:
          SEG:
            is_input: false
            transforms:
              Resample: {like: CT}
    Patch:
      patch_size: [6, 8, 8]
      sampling: random
      foreground: 0.5 # the share of patches that are placed on a label
    batch_size: 2
    augmentations:
      usual:
        data_augmentations:
          # No Flip: label 1 keeps to one side.
          Rotate: {degrees: [30, 0, 0], prob: 0.2} # within the thick slices
          Scale: {factor: [0.7, 1.4], prob: 0.2}
          Brightness: {prob: 0.3}
          Gamma: {prob: 0.3}
          GaussianNoise: {prob: 0.1}
          GaussianBlur: {prob: 0.2}
          Contrast: {prob: 0.15}
          LowResolution: {prob: 0.25}
