# CT from MR: <case>/MR_T1_image and <case>/CT_image, which can have different grids.
Trainer:
  train_name: SYNTHESIS
  manual_seed: 0
  epochs: 4
  steps_per_epoch: 150
  ema_decay: 0.98
  data_log: [MR/IMAGES/4, CT/IMAGES/4, output/IMAGES/4]
  Model:
    classpath: UNet.yml
    UNet:
      norm: null # normalization would remove the absolute intensity that the output needs
      optimizer: {name: AdamW, lr: 3e-3, betas: [0.5, 0.99]}
      warmup_steps: 20
  Dataset:
    dataset_filenames: [./dataset.zarr]
    groups_src:
      MR_T1_image:
        groups_dest:
          MR:
            is_input: true
            transforms:
              Clip: {max_value: "percentile:99.5"}
              Normalize: {} # so that air has the same value in every case
      CT_image:
        groups_dest:
          CT:
            is_input: false
            transforms:
              Resample: {like: MR}
              Clip: {min_value: -1000, max_value: 1500}
              Standardize: {mean: 0, std: 500} # `predict` inverts this
    Patch: {patch_size: [16, 64, 64], sampling: random}
    batch_size: 2
    validation: 0.25
