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
  Dataset:
    dataset_filenames:
    - dataset.zarr
    groups_src:
      CT:
        groups_dest:
          builtin:
            transforms:
            - Clip:
                max_value: 250
            - Resample:
                spacing:
                - 0.8
                - 1.1
                - 2.3
          monai:
            transforms:
            - &id001
              Resample:
                like: builtin
            - GaussianSmooth:
                sigma: 0.5
          user:
            transforms:
            - *id001
            - stages:BoxMean:
                radius: 1
      SEG:
        groups_dest:
          SEG:
            is_input: false
            transforms:
            - Dilate
            - *id001
    Patch: {}
    batch_size: 1
    validation: null
