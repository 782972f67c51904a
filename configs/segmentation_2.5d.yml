# Slice-by-slice segmentation of <case>/CT.mha, with two neighboring slices on each side as channels.
Trainer:
  train_name: SEG_2.5D
  manual_seed: 0
  epochs: 10
  steps_per_epoch: 250
  ema_decay: 0.99
  data_log: [CT/IMAGES/4, SEG/IMAGES/4, output/IMAGES/4]
  Model:
    classpath: UNet.yml
    UNet:
      dim: 2
      optimizer: {name: AdamW, lr: 2e-3}
      warmup_steps: 50
      schedulers:
        CosineAnnealingLR: {T_max: 10}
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
    Patch: {patch_size: [1, 128, 128], extend_slice: 4, sampling: random}
    batch_size: 8
    validation: 0.2
