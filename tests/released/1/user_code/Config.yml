Trainer:
  train_name: RUN
  manual_seed: 0
  epochs: 1
  Model:
    classpath: network:Net
    Net:
      classes: 3
      optimizer:
        name: SGD
        lr: 0.1
        momentum: 0.5
      outputs_criterions:
        output:
          targets_criterions:
            SEG:
              criterions_loader:
                loss:Focal:
                  gamma: 2
  Dataset:
    dataset_filenames:
    - ../dataset.zarr
    groups_src:
      CT:
        groups_dest:
          CT:
            transforms:
            - subclasses:Window
            - stages:BoxMean:
                radius: 1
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
    augmentations:
      own:
        data_augmentations:
        - subclasses:Jitter
        - subclasses:Offset
        - changes:Invert:
            prob: 0.1
    shuffle_window: 1
  EarlyStopping:
    patience: 3
strategy:
  strategy_type: subclasses:cross_validate
