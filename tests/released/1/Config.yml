Trainer:
  train_name: RUN
  manual_seed: 0
  epochs: 1
  Model:
    classpath: torch.nn:Conv3d
    Conv3d:
      in_channels: 1
      out_channels: 3
      kernel_size: 1
      schedulers:
        StepLR:
          step_size: 1
  Dataset:
    dataset_filenames:
    - dataset.zarr
    groups_src:
      CT:
        groups_dest:
          CT:
            transforms:
              Standardize:
                scope: dataset
      SEG:
        groups_dest:
          SEG:
            is_input: false
    Patch:
      patch_size:
      - 4
      - 4
      - 4
    batch_size: 2
    validation: null
  ema_decay: 0.5
strategy:
  strategy_type: kfold
  n_splits: 2
