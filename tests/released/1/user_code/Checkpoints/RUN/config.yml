Trainer:
  train_name: RUN
  manual_seed: 0
  epochs: 1
  steps_per_epoch: null
  max_time: null
  it_validation: null
  whole_case_validation: false
  EarlyStopping:
    monitor: []
    patience: 3
    min_delta: 0.0
    mode: null
  save_checkpoint_mode: BEST
  checkpoint_every: 10min
  ema_decay: 0.0
  data_log: []
  autocast: false
  compile: false
  gradient_checkpoints: []
  gpu_checkpoints: []
  Model:
    classpath: network:Net
    networks: {}
    Net:
      optimizer: {name: SGD, lr: 0.1, momentum: 0.5}
      schedulers: []
      warmup_steps: 0
      nb_batch_per_step: 1
      gradient_clip: null
      initial_weights: null
      outputs_criterions:
        output:
          targets_criterions:
            SEG:
              criterions_loader:
              - loss:Focal: {gamma: 2}
      output_names: {}
      passes: {}
      Patch: null
      dim: null
      regions: {}
      ignore_label: null
      classes: 3
  Dataset:
    dataset_filenames: [../../../dataset.zarr]
    groups_src:
      CT:
        groups_dest:
          CT:
            is_input: true
            transforms:
            - subclasses:Window: {}
            - stages:BoxMean: {radius: 1}
            patch_transforms: []
      SEG:
        groups_dest:
          SEG:
            is_input: false
            transforms: []
            patch_transforms: []
    Patch:
      patch_size: [4, 4, 4]
      overlap: null
      pad_value: null
      extend_slice: 0
      sampling: grid
      foreground: null
    subset: null
    validation: null
    split_indexfile: null
    augmentations:
      own:
        data_augmentations:
        - subclasses:Jitter: {}
        - subclasses:Offset: {}
        - changes:Invert: {prob: 0.1}
        nb: 1
    inline_augmentations: true
    validation_augmentations: false
    shuffle: true
    shuffle_window: 1
    batch_size: 2
    num_workers: null
    prefetch_factor: null
    persistent_workers: null
    pin_memory: false
    use_cache: null
    memory_budget: null
strategy: {strategy_type: 'subclasses:cross_validate', weight_init: default, weight_init_params: null,
  bias_init: null, checkpoint_interval: null, patient_pattern: null, case_table: null,
  case_column: null, patient_column: null, stratify_column: null}
