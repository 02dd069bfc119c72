title: APM's comparison on COCO-20i
benchmarks: [coco]
shots: [1, 5]
headers: [Backbone, Method]
grouped: true
columns: [folds, mean, parameters]
rows:
  - {cells: [VGG-16, PFENet], method: pfenet, set: {backbone: vgg16_bn.tv_in1k}}
  - {cells: [VGG-16, BAM], method: bam, set: {backbone: vgg16_bn.tv_in1k}}
  - {cells: [VGG-16, ProtoFormer], method: protoformer, set: {backbone: vgg16_bn.tv_in1k}}
  - {cells: [VGG-16, APM], method: apm, set: {backbone: vgg16_bn.tv_in1k}}
  - {cells: [ResNet-50, PFENet], method: pfenet, set: {backbone: resnet50s.gluon_in1k}}
  - {cells: [ResNet-50, BAM], method: bam, set: {backbone: resnet50s.gluon_in1k}}
  - {cells: [ResNet-50, ProtoFormer], method: protoformer, set: {backbone: resnet50s.gluon_in1k}}
  - {cells: [ResNet-50, APM], method: apm, set: {backbone: resnet50s.gluon_in1k}}
