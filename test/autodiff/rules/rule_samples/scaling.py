from rule_samples import Sample

SAMPLES = [
    Sample(
        f"arith.scaling_{name}",
        f"""(%x: {source}, %scale: f32) -> {result} {{
          %y = arith.scaling_{name} %x, %scale : {source}, f32 to {result}
          return %y : {result}
        }}""",
        *(0.9, 5.0),
        order=1,
    )
    for name, source, result in (("extf", "f32", "f64"), ("truncf", "f64", "f32"))
]
