# CT from MR with a least-squares GAN: the generator is 2.5D, and the discriminator is 3D.
Trainer:
  train_name: SYNTHESIS_GAN
  manual_seed: 0
  epochs: 4
  steps_per_epoch: 150
  ema_decay: 0.98
  data_log: [MR/IMAGES/4, CT/IMAGES/4, output/IMAGES/4]
  Model:
    classpath: UNet.yml
    UNet:
      Patch: {patch_size: [1, 0, 0], extend_slice: 2} # slice by slice, each with its neighbors
      norm: null
      optimizer: {name: Adam, lr: 2e-3, betas: [0.5, 0.999]}
      outputs_criterions:
        output:
          targets_criterions:
            CT:
              criterions_loader:
                L1Loss: {}
        fake:final_conv:
          targets_criterions:
            1: # the discriminator's target value for real images
              criterions_loader:
                MSELoss:
                  start: 50
                  schedulers: {Constant: {value: 0.02}}
    networks:
      Discriminator:
        classpath: monai.networks.nets:PatchDiscriminator
        PatchDiscriminator:
          spatial_dims: 3
          in_channels: 2
          channels: 8
          num_layers_d: 2
          passes:
            real: [MR, CT]
            fake: [MR, output]
          optimizer: {name: Adam, lr: 5e-4, betas: [0.5, 0.999]}
          outputs_criterions:
            real:final_conv:
              targets_criterions:
                1: {criterions_loader: MSELoss}
            fake:final_conv:
              targets_criterions:
                0: {criterions_loader: MSELoss}
  Dataset:
    dataset_filenames: [./dataset.zarr]
    groups_src:
      MR_T1_image:
        groups_dest:
          MR:
            is_input: true
            transforms:
              Standardize: {}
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
