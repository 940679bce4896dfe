def paddle_inference(folder, threads, *, onednn, optimise=True):
    from paddle import inference

    (graph,) = [*folder.glob("*.json"), *folder.glob("*.pdmodel")]
    weights = graph.with_suffix(".pdiparams")
    config = inference.Config(str(graph), str(weights) if weights.exists() else "")
    config.disable_glog_info()
    config.set_cpu_math_library_num_threads(threads)
    config.switch_ir_optim(optimise)
    config.enable_mkldnn() if onednn else config.disable_mkldnn()
    predictor = inference.create_predictor(config)
    outputs = [predictor.get_output_handle(name) for name in predictor.get_output_names()]

    def run(feeds):
        for name, array in feeds.items():
            predictor.get_input_handle(name).copy_from_cpu(array)
        predictor.run()
        return [output.copy_to_cpu() for output in outputs]

    return run
