Trainer:
  train_name: SEG
  manual_seed: 0
  epochs: 2
  steps_per_epoch: 10
  max_time: null
  it_validation: 10
  whole_case_validation: false
  EarlyStopping: null
  save_checkpoint_mode: BEST
  checkpoint_every: 10min
  ema_decay: 0.93
  data_log: []
  autocast: false
  compile: false
  gradient_checkpoints: []
  gpu_checkpoints: []
  Model:
    classpath: monai.networks.nets:DynUNet
    networks: {}
    DynUNet:
      optimizer: {name: Muon, lr: 0.01, weight_decay: 0.6}
      schedulers: []
      warmup_steps: 1
      nb_batch_per_step: 1
      gradient_clip: null
      initial_weights: null
      outputs_criterions:
        output:
          targets_criterions:
            SEG:
              criterions_loader:
              - DiceCE: {}
      output_names: {}
      passes: {}
      Patch: null
      dim: null
      regions: {}
      ignore_label: null
      spatial_dims: auto
      in_channels: auto
      out_channels: auto
      filters: [8, 8, 8]
      kernel_size:
      - [1, 1, 3]
      - [1, 3, 3]
      - [1, 3, 3]
      strides:
      - 1
      - [1, 1, 2]
      - [1, 2, 1]
      upsample_kernel_size:
      - [1, 1, 2]
      - [1, 2, 1]
      norm_name:
      - instance
      - {affine: true}
  Dataset:
    dataset_filenames: [../../../dataset.zarr]
    groups_src:
      CT:
        groups_dest:
          CT:
            is_input: true
            transforms:
            - Clip: {min_value: 'percentile:0.5', max_value: 'percentile:99.5', margin: 0.5,
                scope: dataset, mask: SEG}
            - Standardize: {scope: dataset, mask: SEG}
            - Canonical: {orientation: LPS}
            - Resample: {spacing: median}
            patch_transforms: []
      SEG:
        groups_dest:
          SEG:
            is_input: false
            transforms:
            - Resample: {like: CT}
            patch_transforms: []
    Patch:
      patch_size: [6, 8, 8]
      overlap: null
      pad_value: null
      extend_slice: 0
      sampling: random
      foreground: 0.5
    subset: null
    validation: 0.2
    split_indexfile: null
    augmentations:
      usual:
        data_augmentations:
        - Rotate:
            degrees: [30, 0, 0]
            prob: 0.2
        - Scale:
            factor: [0.7, 1.4]
            prob: 0.2
        - Brightness: {prob: 0.3}
        - Gamma: {prob: 0.3}
        - GaussianNoise: {prob: 0.1}
        - GaussianBlur: {prob: 0.2}
        - Contrast: {prob: 0.15}
        - LowResolution: {prob: 0.25}
        nb: 1
    inline_augmentations: true
    validation_augmentations: false
    shuffle: true
    shuffle_window: null
    batch_size: 2
    num_workers: null
    prefetch_factor: null
    persistent_workers: null
    pin_memory: false
    use_cache: null
    memory_budget: null
strategy: {strategy_type: single, weight_init: default, weight_init_params: null,
  bias_init: null, checkpoint_interval: null, patient_pattern: null, case_table: null,
  case_column: null, patient_column: null, stratify_column: null}
