//! The names of a model's classes.

use ketch::Model;

/// The COCO dataset's categories by number, from 1. Most models leave out the ten that have no pictures.
const COCO: &str = "\
    person,bicycle,car,motorcycle,airplane,bus,train,truck,boat,traffic light,fire hydrant,,stop sign,\
    parking meter,bench,bird,cat,dog,horse,sheep,cow,elephant,bear,zebra,giraffe,,backpack,umbrella,,,handbag,\
    tie,suitcase,frisbee,skis,snowboard,sports ball,kite,baseball bat,baseball glove,skateboard,surfboard,\
    tennis racket,bottle,,wine glass,cup,fork,knife,spoon,bowl,banana,apple,sandwich,orange,broccoli,carrot,\
    hot dog,pizza,donut,cake,chair,couch,potted plant,bed,,dining table,,,toilet,,tv,laptop,mouse,remote,\
    keyboard,cell phone,microwave,oven,toaster,sink,refrigerator,,book,clock,vase,scissors,teddy bear,hair drier,\
    toothbrush";

/// One name a line.
pub fn parse(text: &str) -> Vec<String> {
    let lines = text.trim_start_matches('\u{feff}').split(['\n', '\r']).map(str::trim);
    lines.filter(|line| !line.is_empty()).map(str::to_owned).collect()
}

/// From its metadata: `labels`, with one a line, or `names`, as Ultralytics writes it.
pub fn of(model: &Model) -> Option<Vec<String>> {
    let metadata = model.metadata();
    let own = metadata.get("labels").map(|text| parse(text)).or_else(|| metadata.get("names").map(|text| quoted(text)));
    own.filter(|labels| !labels.is_empty())
}

/// The strings in a Python literal, such as `{0: 'person', 1: "men's hat"}`.
fn quoted(mut text: &str) -> Vec<String> {
    let next = || {
        let start = text.find(['\'', '"'])?;
        let name;
        (name, text) = text[start + 1..].split_once(&text[start..=start])?;
        Some(name.to_owned())
    };
    std::iter::from_fn(next).collect()
}

/// COCO's, unless the model is known to have another number of classes.
pub fn coco(classes: Option<usize>) -> Vec<String> {
    let all = COCO.split(',').map(str::to_owned);
    match classes {
        None | Some(80) => all.filter(|name| !name.is_empty()).collect(),
        Some(90) => all.collect(),
        Some(_) => Vec::new(),
    }
}
