if [ "$#" -lt 2 ]; then
    echo "Usage: sft.sh GPUS FOLDER [OVERRIDE...]"
    exit 1
fi
gpus=$1
folder=$2
shift 2

torchrun --standalone --nnodes=1 --nproc_per_node=$gpus -m verl.trainer.fsdp_sft_trainer \
    data.train_files=train.parquet \
    data.prompt_key=extra_info \
    data.response_key=extra_info \
    +data.prompt_dict_keys=['question'] \
    +data.response_dict_keys=['answer'] \
    data.train_batch_size=4 \
    data.micro_batch_size_per_gpu=2 \
    model.partial_pretrain=./model \
    model.lora_rank=8 \
    trainer.default_local_dir=$folder \
    trainer.logger=console $@
