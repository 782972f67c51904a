# A network file. A config in the same directory refers to it with `classpath: UNet.yml`, and
# overrides these arguments in its `UNet:` section, directly or with KonfAI's `parameters`.
classpath: monai.networks.nets:UNet
arguments:
  spatial_dims: auto # from the patch
  in_channels: auto # from the input groups
  out_channels: auto # from the target: its labels and the background, its regions, or its channels
  channels: [16, 32, 64]
  strides: [2, 2]
  num_res_units: 1
output_names:
  UNetBlock_0:Head:Conv: output # KonfAI's name for the logits
